"""Brings a model's weights to this node, into the cache in which vLLM will look for them.

The download is a process of its own, so that it has the engine's token, cache and mirror. It leaves
to the engine whatever only vLLM knows how to find.
"""

import asyncio
import fnmatch
import os
import re
import sys
from pathlib import Path
from typing import Any

from serving.plugins import Launch
from serving.replica.process import EngineProcess

# For each `load-format`, vLLM takes the first of these that the repository has.
_PATTERNS = {
    "auto": ("consolidated*.safetensors", "*.safetensors", "*.bin"),
    "hf": ("*.safetensors", "*.bin"),
    "mistral": ("consolidated*.safetensors",),
    **dict.fromkeys(("safetensors", "fastsafetensors", "instanttensor"), ("*.safetensors",)),
}
_HUB_NAME = re.compile(r"([\w.-]+/)?[\w.-]+")


def fetch(source: str, revision: str, folder: str, load_format: str, env: dict[str, Any]) -> str:
    """Download the weights with an engine's `env`. Return why that has failed, or "" if not."""
    if Path(source).exists():
        return ""
    if Path(source).is_absolute():
        return f"the node has no {source}"
    if not _HUB_NAME.fullmatch(source):  # such as a bucket's URL, or a GGUF file's name
        return ""
    command = [sys.executable, "-m", __name__, source, revision, folder, load_format or "auto"]
    # For its usage reports the client asks huggingface.co, whichever mirror the role names.
    env = {"HF_HUB_DISABLE_TELEMETRY": "1", **env}
    try:
        return asyncio.run(_run(Launch(command, env=env)))
    except (OSError, LookupError, ValueError) as error:  # a secret cannot be read
        return str(error)


async def _run(launch: Launch) -> str:
    process = EngineProcess(launch, {}, key=None)
    try:
        ending = await process.wait()
    finally:
        await process.stop(grace=0)
    if ending == "exited with 0":
        return ""
    return process.lines[-1] if process.lines else f"the download {ending}"


def _download(name: str, revision: str, folder: str, load_format: str) -> None:
    # It is slow to import, and only this process needs it.
    import huggingface_hub as hub
    from huggingface_hub.constants import HF_HUB_OFFLINE

    from_modelscope = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
    redirected = from_modelscope or os.environ.get("VLLM_MODEL_REDIRECT_PATH")
    if redirected or HF_HUB_OFFLINE or load_format not in _PATTERNS:
        return
    where: dict[str, Any] = {"revision": revision or None, "cache_dir": folder or None}
    try:
        files = hub.list_repo_files(name, revision=revision or None)
    except Exception:
        if isinstance(hub.try_to_load_from_cache(name, "config.json", **where), str):
            return  # the Hub is out of reach, and vLLM will load what the node has
        raise
    if load_format == "hf":  # Mistral's repositories have the same weights in two formats
        files = [file for file in files if not file.startswith("consolidated")]
    top_level = [file for file in files if "/" not in file]
    matches = (fnmatch.filter(top_level, pattern) for pattern in _PATTERNS[load_format])
    if chosen := next(filter(None, matches), None):
        hub.snapshot_download(name, allow_patterns=chosen, **where)


if __name__ == "__main__":
    try:
        _download(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
