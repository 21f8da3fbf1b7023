"""Undoes a request's `Content-Encoding`, without ever holding more than a body may be."""

import gzip
import io
import math
import sys
import zlib

from router.config.bounds import Bounds
from router.errors import ApiError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ENCODINGS = ("gzip", "x-gzip", "deflate", "zstd")


def read_encoding(header: str) -> str:
    """Return the encoding that a `Content-Encoding` names, or "" for none. Raise a 415 if odd."""
    encoding = header.strip().lower()
    if encoding in ("", "identity"):
        return ""
    if encoding not in ENCODINGS:
        message = f"The Content-Encoding should be gzip, deflate or zstd, not {header[:100]!r}."
        error = ApiError.of(415, "unsupported_encoding", message)
        error.headers["accept-encoding"] = "gzip, deflate, zstd"
        raise error
    return encoding


def decompress(data: bytes, encoding: str, bounds: Bounds) -> bytes:
    """Return a body as it was before it was compressed. Raise if it is broken or too large."""
    most = -1 if bounds.max_body_bytes == math.inf else int(bounds.max_body_bytes) + 1
    try:
        if encoding == "deflate":
            plain = _inflate(data, most)
        elif encoding == "zstd":
            plain = zstd.ZstdFile(io.BytesIO(data)).read(most)
        else:
            plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(most)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        message = f"The body is not {encoding}, as its Content-Encoding says: {error}"
        raise ApiError.bad_request(message) from None
    if len(plain) > bounds.max_body_bytes:
        raise bounds.error_for("maxBodyBytes")
    return plain


def _inflate(data: bytes, most: int) -> bytes:
    # HTTP's `deflate` has zlib's header, which .NET's and PHP's functions of that name leave out.
    has_header = data[:1] and data[0] & 0x0F == zlib.DEFLATED and int.from_bytes(data[:2]) % 31 == 0
    inflater = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    plain = inflater.decompress(data, max(most, 0))
    if not inflater.eof and len(plain) != most:
        raise EOFError("it ends too soon")
    return plain
