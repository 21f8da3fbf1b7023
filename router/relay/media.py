"""The URLs that an engine would fetch for a prompt."""

from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Raw

# Those that hold content parts, on any route.
PROMPT_FIELDS = frozenset(
    """
    messages system input previous_input_messages
    query queries documents items text_1 text_2 data_1 data_2
    """.split()  # noqa: SIM905
)
# vLLM takes these with or without a `type`, as a string or as an object with a `url`.
_LINKS = frozenset({"image_url", "audio_url", "video_url", "source"})
_NESTED = frozenset({"content", "output"})


def may_have_urls(data: bytes) -> bool:
    """Each is under a key that ends in `url`, whose letters JSON may also write as escapes."""
    return b'url"' in data or (b"\\" in data and (b"\\u007" in data or b"\\u006" in data))


def media_urls(fields: Mapping[str, Raw]) -> tuple[str, ...]:
    """All but `data:` URLs, so that one with an odd scheme is not let through unseen."""
    prompts = [msgspec.json.decode(raw) for name, raw in fields.items() if name in PROMPT_FIELDS]
    return tuple(url for url in _urls(prompts) if url and url[:5].lower() != "data:")


def _urls(node: object) -> Iterator[str]:
    if isinstance(node, list):
        for each in node:
            yield from _urls(each)
    elif isinstance(node, dict):
        for name, value in node.items():
            if name in _NESTED:
                yield from _urls(value)
            elif name in _LINKS and isinstance(url := _link(name, value), str):
                yield url


def _link(name: str, value: object) -> object:
    if isinstance(value, dict):
        return value.get("url")
    return None if name == "source" else value
