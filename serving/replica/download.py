"""Downloads an adapter from a model hub, and makes a link to the folder that holds it.

It is a process of its own, so that it has the engine's token, cache and mirror, and can be killed.
"""

import importlib
import os
import sys
from pathlib import Path


def main(source: str, link: str, patterns: list[str]) -> None:
    name, _, revision = source.partition("@")
    if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        hub = importlib.import_module("modelscope")
    else:
        hub = importlib.import_module("huggingface_hub")
    try:
        # A pattern would also match in the folders of a training run's checkpoints.
        files = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
        folder = hub.snapshot_download(name, revision=revision or None, **files)
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
    Path(link).symlink_to(Path(folder).absolute())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3:])
