"""One prompt and its output, as lengths."""

from collections.abc import Hashable, Iterable


class Sequence:
    """`block_hashes` name the prompt's leading full blocks, each hash standing for the whole
    prefix up to there. Blocks that it does not name are shared with no other sequence.
    """

    __slots__ = (
        "block_hashes",
        "blocks",
        "cached_blocks",
        "cached_tokens",
        "computed",
        "ended",
        "keep_blocks",
        "length",
        "max_length",
        "prefilled",
        "prompt_tokens",
    )

    def __init__(
        self,
        prompt_tokens: int,
        output_tokens: int,
        block_hashes: Iterable[Hashable] = (),
        *,
        prefilled: bool = False,
        keep_blocks: bool = False,
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.max_length = prompt_tokens + output_tokens
        self.block_hashes = list(block_hashes)
        self.prefilled = prefilled  # another engine has computed the prompt's KV
        self.keep_blocks = keep_blocks  # past the last token, for another engine to read

        self.length = prompt_tokens  # the prompt and the output so far
        self.computed = 0  # tokens whose KV is in its blocks
        self.blocks = 0  # how many it holds
        self.cached_blocks = 0  # how many of those, from the first, are in the prefix cache
        self.cached_tokens: int | None = None  # its prefix cache hit, when first admitted
        self.ended = False

    @property
    def generated(self) -> int:
        return self.length - self.prompt_tokens
