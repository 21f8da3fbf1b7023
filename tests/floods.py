"""Input that would take gigabytes or minutes if it were read. Run as a program, under caps."""

import contextlib
import json
import resource
import sys
import time
from pathlib import Path

import psutil

from router.config.bounds import DEFAULT_BOUNDS
from router.errors import ApiError
from router.request.body import Body, Route
from router.request.parser import SentObject
from serving.config.file import ConfigError, parse_args, read_documents
from serving.importing.source import Manifests

MEMORY = 400 * 2**20  # beyond what the imports take
SECONDS = 30  # of CPU, for all of them
FULL = int(DEFAULT_BOUNDS.max_body_bytes) - 1000


def body(piece, start=b'"prompt":[', end=b"0]", size=FULL):
    """Parse a completion whose body repeats `piece` until it has about `size` bytes."""
    return Body(
        Route.COMPLETIONS, b'{"model":"m",%b%b%b}' % (start, piece * (size // len(piece)), end)
    )


def handle(**fields):
    """Parse a handle's call with these fields, in this process."""
    SentObject(Route.COMPLETIONS, {"model": "m"} | fields, False, DEFAULT_BOUNDS).parse()


def doubled(value, times):
    return doubled([value, value], times - 1) if times else value


def aliases(first, twice, times):
    """Return YAML in which each anchor is `twice`, with `@` for the anchor before it."""
    lines = (f"a{n + 1}: &a{n + 1} {twice.replace('@', f'*a{n}')}\n" for n in range(times))
    return f"a0: &a0 {first}\n{''.join(lines)}"


def saved(text):
    (path := Path(sys.argv[1]) / "flood.yaml").write_text(text)
    return path


def embedded():
    one = "kind: EndpointPickerConfig\n" + aliases("[x]", "[@, @]", 15)
    return json.dumps({"kind": "ConfigMap", "data": {f"f{n}": one for n in range(1000)}})


def loop():
    (itself := []).append(itself)
    return itself


# Each flood, with words that its error must have.
FLOODS = {
    "numbers": (lambda: body(b"999,"), "maxBodyValues"),
    "lists": (lambda: body(b"[],", size=10**7), "maxBodyParts"),
    "strings": (lambda: body(b'",",'), "maxBodyParts"),
    "keys": (lambda: body(b'"a":1,', b"", b'"b":1'), "maxBodyParts"),
    "depth": (lambda: body(b"["), "maxBodyDepth"),
    "digits": (lambda: body(b"9"), "not a valid request"),
    "choices": (lambda: body(b'"a",', b'"n":2000000000,"prompt":[', b'""]', 99), "maxSequences"),
    "a repeated prompt": (lambda: handle(prompt=["x" * 2**20] * 10**5), "maxBodyBytes"),
    "a repeated list": (lambda: handle(prompt=[[0] * 10**5] * 10**5), "maxBodyValues"),
    "a repeated nest": (lambda: handle(prompt=[loop()] * 400_000), "maxBodyParts"),
    "a body in itself": (lambda: handle(prompt=loop()), "maxBodyDepth"),
    "an endless file": (lambda: read_documents(Path("/dev/zero")), "is over 8,388,608 bytes"),
    "aliases": (lambda: read_documents(saved(aliases("[x]", "[@, @]", 60))), "524,288 values"),
    "merges": (lambda: read_documents(saved(aliases("{k: 1}", "{<<: [@, @]}", 30))), "values"),
    "long aliases": (lambda: read_documents(saved(aliases("x" * 9999, "[@, @]", 15))), "bytes"),
    "brackets": (lambda: read_documents(saved("[" * 10**6)), "nested over 64"),
    "embedded files": (lambda: Manifests([saved(embedded())]), "524,288 values"),
    "args from Serve": (lambda: parse_args({"models": doubled({}, 50)}), "524,288 values"),
}


def refusal(flood):
    """Try a flood, and return the message of the error that stops it."""
    try:
        flood()
    except (ApiError, ConfigError, RuntimeError) as error:
        return getattr(error, "message", "") or str(error)
    return "It was let in."


if __name__ == "__main__":
    room = psutil.Process().memory_info().vms + MEMORY
    with contextlib.suppress(ValueError):  # macOS has no such cap
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (until := int(time.process_time()) + SECONDS, until))
    for name, (flood, words) in FLOODS.items():
        began, said = time.process_time(), refusal(flood)
        print(f"{name}, {time.process_time() - began:.2f} s: {said[:300]}", flush=True)
        assert words in said
