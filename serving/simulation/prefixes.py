"""Stands in for hashing a prompt's text, which a workload does not have."""

import itertools

from serving.simulation.workload import Request


def shared_hashes(request: Request, block_tokens: int) -> list[int]:
    """A hash for each leading full block that its prefix ids cover, of all up to that block."""
    size = request.tokens_per_id
    chain = list(itertools.accumulate(request.prefix_ids, _link, initial=size))[1:]
    covered = min(request.input_tokens, len(chain) * size)
    return [chain[last // size] + last for last in range(block_tokens - 1, covered, block_tokens)]


def prompt_hashes(request: Request, number: int, block_tokens: int) -> tuple[int, ...]:
    """One for every full block: a router cannot tell which of them no other prompt will share."""
    shared = shared_hashes(request, block_tokens)
    own = range(len(shared), request.input_tokens // block_tokens)
    return (*shared, *(hash((0, number, block)) for block in own))


def _link(before: int, prefix_id: int) -> int:
    return hash((before, prefix_id))  # unlike that of text, the same in every process
