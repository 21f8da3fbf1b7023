"""Finds vLLM's server in a command line, and translates its arguments into settings."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from serving.config.file import parse_documents
from serving.engine_args import FORBIDDEN_FLAGS, SHORT_NAMES, as_flags
from serving.importing.draft import without_empty
from serving.importing.secrets import Secrets
from serving.importing.shell import UNKNOWN
from serving.importing.source import Field, normalized

# One of vLLM's servers, as a module or as a file.
_SERVER_MODULE = re.compile(
    r"(-m|.*/)?vllm[./]entrypoints[./]"
    r"((openai[./])?api_server|launchers[./]api_server[./]entry)(\.py)?"
)
_CLI = re.compile(r"(-m|.*/)?vllm([./]entrypoints[./]cli[./]main(\.py)?)?")
# Programs that may have vLLM's command among their words, and do not run it.
_ONLY_MENTION = ("echo", "printf", "grep", "pgrep", "pkill")
# Flags that tell vLLM's arguments from another engine's.
_OWN_FLAGS = re.compile(
    r"--(max.model.len|max.num.(seqs|batched.tokens)|gpu.memory.utilization|enforce.eager"
    r"|(no.)?enable.prefix.caching|kv.transfer.config|enable.auto.tool.choice)(=.*)?"
)
_FLAG = re.compile(r"--?[A-Za-z]")
_LONG_NAMES = SHORT_NAMES | {
    "q": "quantization",
    "n": "nnodes",
    "r": "node-rank",
    "ac": "attention-config",
    "cc": "compilation-config",
    "sc": "speculative-config",
    "ep": "enable-expert-parallel",
    "asc": "api-server-count",
    "dcp": "decode-context-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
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


@dataclass
class VllmSettings:
    """What a vLLM command line says: its model, served names, other flags and adapters."""

    model: str
    served_names: list[str] = field(default_factory=list)
    args: dict[str, Any] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)


def vllm_arguments(words: list[str]) -> list[str] | None:
    """Return the arguments of vLLM's server in this command, or None if it runs something else."""
    if PurePosixPath(words[0]).name in _ONLY_MENTION:
        return None
    for position, word in enumerate(words):
        if _SERVER_MODULE.fullmatch(word):
            return words[position + 1 :]
        if _CLI.fullmatch(word) and words[position + 1 : position + 2] == ["serve"]:
            return words[position + 2 :]
    return None


def has_vllm_flags(words: list[str]) -> bool:
    """Return whether these arguments have a flag that only vLLM takes."""
    return any(map(_OWN_FLAGS.fullmatch, words))


def read_vllm(
    words: list[str], where: Field, secrets: Secrets, files: Mapping[str, Field]
) -> VllmSettings:
    """Translate the arguments of vLLM's server. `where` takes notes on those that are left out.

    `files` are those that the pod mounts, by path. One of them may be vLLM's `--config`.
    """
    flags = dict(_flags(words, where))
    if config := flags.pop("config", None):
        written = _config_words(files.get(config[0]), where)
        secrets.note_command(["vllm", *written])
        flags = dict(_flags(written, where)) | flags
    positional = flags.pop("", [])
    models = flags.pop("model", None) or positional
    if positional and config:  # the command line wins over the file
        models = positional
    if not models or UNKNOWN in models[0]:
        where.fail("cannot tell which model it serves; write it out, first or after --model")
    if secrets.is_secret(models[0]):
        where.fail("its model's address has a secret in it; name the model without")
    if any(word != models[0] for word in positional):
        where.leave_out_part(
            "a word that follows no flag", "only running the script would tell what it is"
        )
    vllm = VllmSettings(models[0])
    for name, values in flags.items():
        if name in _RESERVED_FLAGS and name != "served-model-name":
            where.leave_out_part(f"--{name}", _RESERVED_FLAGS[name])
        elif any(UNKNOWN in value for value in values):
            where.leave_out_part(f"--{name}", "its value is known only when the pod runs")
        elif any(map(secrets.is_secret, values)):
            where.leave_out_part(f"--{name}", "its value has a secret in it")
        elif name == "served-model-name":
            vllm.served_names = [normalized(value) for value in values]
        elif name == "lora-modules":
            vllm.adapters = dict(_adapter(value, where) for value in values)
        elif not values:
            vllm.args[name.removeprefix("no-")] = not name.startswith("no-")
        else:
            typed = [_typed(value) for value in values]
            vllm.args[name] = typed if len(typed) > 1 else typed[0]
    return vllm


def _config_words(file: Field | None, where: Field) -> list[str]:
    """Return the settings in vLLM's `--config` file as the words of a command line."""
    if not file:
        where.fail("its --config file is in no ConfigMap in these files; add that ConfigMap")
    documents = parse_documents(file.verbatim().encode(), file.source.name)
    if [type(each) for each in documents] != [dict]:
        file.fail("should be one mapping of vLLM's flags")
    plain = json.loads(json.dumps(documents[0], default=str, skipkeys=True))
    return list(as_flags(without_empty(plain)))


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
        # What looks like a short flag may be a secret that starts with a dash.
        shown = written.replace(UNKNOWN, "$") if written.startswith("--") else written[:2]
        where.fail(f"cannot read the flag that starts with {shown}; write its long name")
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
