"""The model and flags in a vLLM command line."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from serving.engine_args import REFUSED, SHORT_NAMES
from serving.importing.fields import Field, composed
from serving.importing.kthena.shell import UNKNOWN

_SERVERS = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.cli.main")
_SHORT = SHORT_NAMES | {
    "q": "quantization",
    "cc": "compilation-config",
    "ep": "enable-expert-parallel",
}
_OURS = REFUSED | dict.fromkeys(
    (
        *("distributed-executor-backend", "data-parallel-backend", "data-parallel-address"),
        *("data-parallel-rpc-port", "data-parallel-rank", "data-parallel-start-rank"),
        *("data-parallel-size-local", "data-parallel-hybrid-lb"),
    ),
    REFUSED["nnodes"],
)
_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass
class Vllm:
    model: str
    served_names: list[str] = field(default_factory=list)
    args: dict[str, Any] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)


def vllm_arguments(words: list[str]) -> list[str] | None:
    """What follows the program, if that is vLLM's server."""
    for position, word in enumerate(words):
        rest = words[position + 1 :]
        if word in _SERVERS or (PurePosixPath(word).name == "vllm" and rest[:1] == ["serve"]):
            return rest[rest[:1] == ["serve"] :]
    return None


def read_vllm(words: list[str], where: Field) -> Vllm:
    flags = dict(_flags(words, where))
    models = flags.pop("model", None) or flags.get("", [])
    if not models or UNKNOWN in models[0]:
        where.fail("cannot tell which model it serves; write it out, first or after --model")
    if [word for word in flags.pop("", []) if word != models[0]]:
        where.omit("a word that follows no flag", "only running the script would tell what it is")
    vllm = Vllm(models[0])
    for name, values in flags.items():
        if any(UNKNOWN in value for value in values) and name not in _OURS:
            where.omit(f"--{name}", "its value is known only when the pod runs")
        elif name == "served-model-name":
            vllm.served_names = [composed(value) for value in values]
        elif name == "lora-modules":
            vllm.adapters = dict(_adapter(value, where) for value in values)
        elif name in _OURS:
            where.omit(f"--{name}", _OURS[name])
        elif not values:
            vllm.args[name.removeprefix("no-")] = not name.startswith("no-")
        else:
            typed = [_typed(value) for value in values]
            vllm.args[name] = typed if len(typed) > 1 else typed[0]
    return vllm


def _flags(words: list[str], where: Field) -> Iterator[tuple[str, list[str]]]:
    """Each name with its values. What comes before the first has the empty name."""
    name, values = "", list[str]()
    for word in words:
        if word == UNKNOWN and (values or not name):
            where.omit("a variable among its flags", "its value is known only when the pod runs")
        elif not _FLAG.match(word):
            values.append(word)
        else:
            yield name, values
            written, equals, value = word.partition("=")
            name, values = _long_name(written, where), [value] if equals else []
    yield name, values


def _long_name(written: str, where: Field) -> str:
    flag, dot, rest = written.lstrip("-").partition(".")
    if UNKNOWN in written or not (written.startswith("--") or flag in _SHORT):
        where.fail(f"cannot read the flag {written.replace(UNKNOWN, '$')}; write its long name")
    return _SHORT.get(flag, flag.replace("_", "-")) + dot + rest


def _typed(value: str) -> Any:
    """Only where it would be written back the same. A JSON list must stay one word."""
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(value)
        if isinstance(parsed, dict) or (type(parsed) in (int, float) and repr(parsed) == value):
            return parsed
    return value


def _adapter(value: str, where: Field) -> tuple[str, str]:
    described = _typed(value)
    if isinstance(described, dict) and {"name", "path"} <= described.keys():
        return composed(str(described["name"])), str(described["path"])
    name, equals, path = value.partition("=")
    return (composed(name), path) if equals else where.fail("--lora-modules should be NAME=PATH")
