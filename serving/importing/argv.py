"""Translates an engine's command line: vLLM's into settings, and any other's into a safe copy."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from router.config.secrets import SECRET_NAME
from serving.engine_args import FORBIDDEN_FLAGS, SHORT_NAMES
from serving.importing.shell import UNKNOWN, WORD
from serving.importing.source import Field, normalized

_SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.cli.main")
_FLAG = re.compile(r"--?[A-Za-z]")
_LONG_NAMES = SHORT_NAMES | {
    "q": "quantization",
    "cc": "compilation-config",
    "ep": "enable-expert-parallel",
}
# The flags that a config may not give vLLM, each with the reason.
_RESERVED_FLAGS = FORBIDDEN_FLAGS | dict.fromkeys(
    (
        *("distributed-executor-backend", "data-parallel-backend", "data-parallel-address"),
        *("data-parallel-rpc-port", "data-parallel-rank", "data-parallel-start-rank"),
        *("data-parallel-size-local", "data-parallel-hybrid-lb"),
    ),
    FORBIDDEN_FLAGS["nnodes"],
)

_SECRET_FLAG = re.compile(
    r"--(?:[a-z]+[-_])*(?:api[-_]?keys?|(?:hf|hub|api|auth|access)[-_]token|secret|password)"
)
_SECRET_FLAG_IN_SCRIPT = re.compile(
    rf"(?<!\S)({_SECRET_FLAG.pattern})(?:=|(?:[^\S\n]|\\\n)++(?!--))({WORD})", re.S
)
_ASSIGNMENT = re.compile(rf"(?<![^\s;&|])(\w++)=({WORD})", re.S)
_VARIABLE = re.compile(r"\"?\$\{?\w+\}?\"?")


@dataclass
class VllmSettings:
    """What a vLLM command line says: its model, served names, other flags and adapters."""

    model: str
    served_names: list[str] = field(default_factory=list)
    args: dict[str, Any] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)


def vllm_arguments(words: list[str]) -> list[str] | None:
    """Return the arguments of vLLM's server in this command, or None if it runs something else."""
    for position, word in enumerate(words):
        rest = words[position + 1 :]
        serve_follows = rest[:1] == ["serve"]
        if word in _SERVER_MODULES or (PurePosixPath(word).name == "vllm" and serve_follows):
            return rest[1:] if serve_follows else rest
    return None


def read_vllm(words: list[str], where: Field) -> VllmSettings:
    """Translate the arguments of vLLM's server. `where` takes notes on those that are left out."""
    flags = dict(_flags(words, where))
    positional = flags.pop("", [])
    models = flags.pop("model", None) or positional
    if not models or UNKNOWN in models[0]:
        where.fail("cannot tell which model it serves; write it out, first or after --model")
    if any(word != models[0] for word in positional):
        where.leave_out_part(
            "a word that follows no flag", "only running the script would tell what it is"
        )
    vllm = VllmSettings(models[0])
    for name, values in flags.items():
        if any(UNKNOWN in value for value in values) and name not in _RESERVED_FLAGS:
            where.leave_out_part(f"--{name}", "its value is known only when the pod runs")
        elif name == "served-model-name":
            vllm.served_names = [normalized(value) for value in values]
        elif name == "lora-modules":
            vllm.adapters = dict(_adapter(value, where) for value in values)
        elif name in _RESERVED_FLAGS:
            where.leave_out_part(f"--{name}", _RESERVED_FLAGS[name])
        elif not values:
            vllm.args[name.removeprefix("no-")] = not name.startswith("no-")
        else:
            typed = [_typed(value) for value in values]
            vllm.args[name] = typed if len(typed) > 1 else typed[0]
    return vllm


def _flags(words: list[str], where: Field) -> Iterator[tuple[str, list[str]]]:
    """Yield each flag's long name and values. Words before the first flag have the empty name."""
    name = ""
    values: list[str] = []
    for word in words:
        if word == UNKNOWN and (values or not name):
            where.leave_out_part(
                "a variable among its flags", "its value is known only when the pod runs"
            )
        elif not _FLAG.match(word):
            values.append(word)
        else:
            yield name, values
            written, equals, value = word.partition("=")
            name = _long_name(written, where)
            values = [value] if equals else []
    yield name, values


def _long_name(written: str, where: Field) -> str:
    """Return a flag's name in `engineArgs`, such as `tensor-parallel-size` for `-tp`."""
    flag, dot, rest = written.lstrip("-").partition(".")
    if UNKNOWN in written or not (written.startswith("--") or flag in _LONG_NAMES):
        where.fail(f"cannot read the flag {written.replace(UNKNOWN, '$')}; write its long name")
    return _LONG_NAMES.get(flag, flag.replace("_", "-")) + dot + rest


def _typed(value: str) -> Any:
    """Return a flag's value as a number or a mapping if vLLM would get the same back, else as text.

    A JSON list stays text, because a list in `engineArgs` becomes several words.
    """
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(value)
        if isinstance(parsed, dict) or (type(parsed) in (int, float) and repr(parsed) == value):
            return parsed
    return value


def _adapter(value: str, where: Field) -> tuple[str, str]:
    """Return the name and source in a value of `--lora-modules`, which is JSON or NAME=PATH."""
    described = _typed(value)
    if isinstance(described, dict) and {"name", "path"} <= described.keys():
        return normalized(str(described["name"])), str(described["path"])
    name, equals, path = value.partition("=")
    if not equals:
        where.fail("--lora-modules should be NAME=PATH")
    return normalized(name), path


def without_secrets(words: list[str], where: Field) -> list[str]:
    """Return a command without the secrets in it, because Serve logs the config.

    A secret may be the value of a flag or of a variable, in a word of its own or inside a script.
    """
    kept = []
    rest = words[::-1]  # the next word is last
    while rest:
        word = rest.pop()
        flag, equals, value = word.partition("=")
        if _SECRET_FLAG.fullmatch(flag):
            if equals:
                if _drop_secret_flag(flag, value, where):
                    continue
            elif (
                rest and not rest[-1].startswith("--") and _drop_secret_flag(flag, rest[-1], where)
            ):
                rest.pop()
                continue
        cleaned = _script_without_secrets(word, where)
        if cleaned or not word:
            kept.append(cleaned)
    return kept


def _script_without_secrets(script: str, where: Field) -> str:
    """Remove a script's secret flags, and make its secret variables come from the environment."""

    def replace_flag(match: re.Match[str]) -> str:
        flag, value = match.groups()
        return "" if _drop_secret_flag(flag, value, where) else match[0]

    def replace_assignment(match: re.Match[str]) -> str:
        name, value = match.groups()
        if not SECRET_NAME.search(name) or _VARIABLE.fullmatch(value):
            return match[0]
        where.note_change(
            f"{name} is read from the node's environment: set {name} where Ray starts"
        )
        is_whole_word = match[0] == match.string  # as after `env`, where no shell would fill it in
        return "" if is_whole_word else f'{name}="${name}"'

    return _ASSIGNMENT.sub(replace_assignment, _SECRET_FLAG_IN_SCRIPT.sub(replace_flag, script))


def _drop_secret_flag(flag: str, value: str, where: Field) -> bool:
    """Return whether a flag that takes a secret must be dropped, and if so note why."""
    if "key" in flag:
        where.leave_out_part(flag, "it would lock the router out of its own engine")
        return True
    if _VARIABLE.fullmatch(value):
        return False
    where.leave_out_part(flag, "it is a secret; give it in env, with fromEnv")
    return True
