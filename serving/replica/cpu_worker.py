"""A patch for a fault in the workers of vLLM 0.32's CPU build, which `mends` cannot reach.

Importing this module applies it.
"""

import contextlib
from typing import Any


class CpuWorkerMends:
    """An empty extension. `--worker-extension-cls` is how a worker comes to import this module."""


def _leave_unused_seeds_alone() -> None:
    """Keep a seeded request's generator out of the steps whose sample is thrown away.

    vLLM samples after each chunk of a prompt, and then rewinds the generator. A CPU's generator
    refuses, which kills the engine.
    """
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    sample_tokens = CPUModelRunner.sample_tokens

    def sample_without_them(runner: Any, *args: Any, **kwargs: Any) -> Any:
        generators, unused = {}, {}
        with contextlib.suppress(AttributeError):
            generators, discarded = runner.input_batch.generators, runner.discard_request_mask.np
            unused = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            return sample_tokens(runner, *args, **kwargs)
        finally:
            generators.update(unused)

    CPUModelRunner.sample_tokens = sample_without_them


with contextlib.suppress(ImportError, AttributeError):  # a role may bring another vLLM
    _leave_unused_seeds_alone()
