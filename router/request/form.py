"""The multipart body of a request for a transcription or a translation."""

import math
import secrets
from collections import defaultdict
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from xxhash import xxh3_64_intdigest

from router.config.bounds import Bounds
from router.errors import ApiError
from router.request.body import MAX_FIELDS, Body, Route, invalid_body
from router.request.prompt import CHARACTERS_PER_TOKEN, TOKENS_PER_MEDIA_PART, Prompt

AUDIO_BYTES_PER_TOKEN = 320  # at 128 kbit/s; the sound is not decoded, so its length is unknown

_MULTIPART = "multipart/form-data"
_PLAIN_FORMATS = (Raw(b'"text"'), Raw(b'"srt"'), Raw(b'"vtt"'))


class Form(Body):
    """A body of text fields and one file. Its fields are checked as a JSON body's are.

    The engine gets a form that is written anew, so it cannot read a field that the router did not.
    """

    def __init__(self, route: Route, data: bytes, content_type: str, bounds: Bounds) -> None:
        try:
            texts, file = _read_parts(data, content_type)
            super().__init__(route, msgspec.json.encode(texts), bounds)
        except ValueError as error:
            raise invalid_body(error) from None
        file.file_object.seek(0)
        self._file = file.file_object.read()
        self._boundary = secrets.token_hex(16)
        file_name = quote((file.file_name or b"")[-255:])
        self._file_head = self._head("file", f'; filename="{file_name}"')
        # They are written here, so that the event loop only has to join them.
        self._parts = {k: self._part(k, msgspec.json.decode(v)) for k, v in self.fields.items()}
        self._hash = xxh3_64_intdigest(self._file, self._hash) >> 1
        self.content_type = f"{_MULTIPART}; boundary={self._boundary}"
        sound = max(len(self._file) // AUDIO_BYTES_PER_TOKEN, TOKENS_PER_MEDIA_PART)
        self.prompt = Prompt(sound + self.size // CHARACTERS_PER_TOKEN, has_media=True)
        self.size = len(data)
        self.binary_answer = self.fields.get("response_format") in _PLAIN_FORMATS
        for option in ("include_usage", "continuous_usage_stats"):
            if f"stream_{option}" in self.fields:
                self.stream_options[option] = self.fields[f"stream_{option}"]

    def for_engine(self, model: str, **extra: Any) -> bytes:
        """Return the form to send to an engine, with those extra fields that a form has."""
        ours: dict[str, object] = {"model": model}
        if limit := extra.get("max_completion_tokens") or extra.get("max_tokens"):
            ours["max_completion_tokens"] = limit
        if (extra.get("stream_options") or {}).get("include_usage") is True:
            ours["stream_include_usage"] = True
        parts = self._parts | {name: self._part(name, value) for name, value in ours.items()}
        end = f"\r\n--{self._boundary}--\r\n".encode()
        return b"".join([*parts.values(), self._file_head, self._file, end])

    def release(self) -> None:
        super().release()
        self._file = b""
        self._parts = {}

    def _part(self, name: str, value: object) -> bytes:
        """Return a text field as it is sent, once for each of its values."""
        values = value if isinstance(value, list) else [value]
        return b"".join([self._head(name) + _as_text(each) + b"\r\n" for each in values])

    def _head(self, name: str, more: str = "") -> bytes:
        disposition = f'form-data; name="{quote(name, "[]")}"{more}'
        return f"--{self._boundary}\r\ncontent-disposition: {disposition}\r\n\r\n".encode()


def _read_parts(data: bytes, content_type: str) -> tuple[dict[str, object], File]:
    """Return a form's text fields, of which a repeated one is a list, and its file."""
    kind, options = parse_options_header(content_type)
    if kind.decode("latin-1").lower() != _MULTIPART:
        raise ValueError(f"its Content-Type should be {_MULTIPART}")
    parts: list[Field | File] = []

    def add(part: Field | File) -> None:
        parts.append(part)
        if len(parts) > MAX_FIELDS:
            raise ValueError(f"it has over {MAX_FIELDS:,} fields")

    in_memory: Any = {"MAX_MEMORY_FILE_SIZE": math.inf}
    parser = FormParser(_MULTIPART, add, add, boundary=options.get(b"boundary"), config=in_memory)
    parser.write(data)
    parser.finalize()
    files = [part for part in parts if isinstance(part, File)]
    if [file.field_name for file in files] != [b"file"]:
        raise ApiError.bad_request("The form needs one whole file, named `file`.", param="file")
    values = defaultdict[str, list[str]](list)
    for part in parts:
        if isinstance(part, Field) and part.value:  # vLLM takes an empty field for an absent one
            values[(part.field_name or b"").decode()].append(part.value.decode())
    texts: dict[str, object] = {k: v[0] if len(v) == 1 else v for k, v in values.items()}
    if "vllm_xargs" in texts:  # JSON, from which the steering fields must be dropped too
        texts["vllm_xargs"] = msgspec.json.decode(values["vllm_xargs"][-1], type=dict[str, Any])
    return texts, files[0]


def _as_text(value: object) -> bytes:
    return value.encode() if isinstance(value, str) else msgspec.json.encode(value)
