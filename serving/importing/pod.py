"""Finds the engine in a pod template, and what it needs."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from router.config.secrets import SECRET_NAME
from serving.config.role import MIN_CPUS
from serving.engine_args import REFUSED, SHORT_NAMES
from serving.importing.shell import UNKNOWN, WORD, Command, commands, expand_kubernetes
from serving.importing.source import Field, Json, Manifests, composed, without_empty

# MERGED environment:
# MERGED A container's environment.


FROM_KTHENA = dict.fromkeys(("GROUP_SIZE", "WORKER_INDEX", "ENTRY_ADDRESS"), UNKNOWN)

_OWN_VARIABLES = {
    *(*FROM_KTHENA, "VLLM_HOST_IP", "VLLM_API_KEY", "SLUICE_ENGINE_KEY", "CUDA_VISIBLE_DEVICES"),
    *("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"),
}
_PLACEHOLDER = re.compile(r"\$\{?(\w+)\}?")


class Environment:
    """`variables` are for reading its command, and `settings` are for the config."""

    def __init__(self, env: Field, env_from: list[Field], manifests: Manifests) -> None:
        self.variables: dict[str, str] = dict(FROM_KTHENA)
        self.settings: Json = {}
        for each in env_from:
            self._add_all(each, manifests)
        for entry in env.items():
            self._add_entry(entry, manifests)

    def export(self, variables: Mapping[str, str], where: Field) -> None:
        for name, value in variables.items():
            self._set(name, value, where)

    def _add_all(self, source: Field, manifests: Manifests) -> None:
        if data := dict(_config_map(source["configMapRef"], manifests)):
            prefix = source["prefix"].text("")
            self.export({prefix + key: value.verbatim() for key, value in data.items()}, source)
        else:
            source.leave("what it holds is not in these files")

    def _add_entry(self, entry: Field, manifests: Manifests) -> None:
        name, source = entry["name"].text(), entry["valueFrom"]
        value = UNKNOWN
        if source.take() and source["secretKeyRef"] and name not in _OWN_VARIABLES:
            self.variables[name] = UNKNOWN
            return self._refer(name, name, entry)
        if ref := source["configMapKeyRef"]:
            found = dict(_config_map(ref, manifests)).get(ref["key"].text())
            value = found.verbatim() if found else UNKNOWN
        elif not source:
            try:
                value = expand_kubernetes(entry["value"].verbatim(""), self.variables)
            except ValueError as error:
                entry.fail(str(error))
        return self._set(name, value, entry)

    def _set(self, name: str, value: str, where: Field) -> None:
        self.variables[name] = FROM_KTHENA.get(name, value)
        self.settings.pop(name, None)
        if name in _OWN_VARIABLES:
            where.omit(name, "Sluice sets it for each engine")
        elif UNKNOWN in value:
            where.omit(name, "its value is known only when the pod runs")
        elif placeholder := _PLACEHOLDER.fullmatch(value):
            self._refer(name, placeholder[1], where)
        elif value and SECRET_NAME.search(name):  # Serve logs the config
            self.variables[name] = UNKNOWN  # or it would be written wherever it is used
            self._refer(name, name, where)
        else:
            self.settings[name] = value
            if name.endswith("_SOCKET_IFNAME"):
                where.change(f"{name} now names an interface of the node, not of a pod")

    def _refer(self, name: str, variable: str, where: Field) -> None:
        self.settings[name] = {"fromEnv": variable}
        where.change(f"{name} is read from the node's environment: set {variable} where Ray starts")


def _config_map(ref: Field, manifests: Manifests) -> Iterator[tuple[str, Field]]:
    if ref and (found := manifests.named("ConfigMap", ref["name"].text())):
        yield from found["data"].entries()


def mounted_files(pod: Field, container: Field, manifests: Manifests) -> dict[str, Field]:
    """The files of the ConfigMaps among the manifests, by their path in the container."""
    volumes = {str(each["name"].value): each["configMap"] for each in pod["volumes"].items()}
    files = {}
    for mount in container["volumeMounts"].items():
        folder, only = str(mount["mountPath"].value).rstrip("/"), mount["subPath"].value
        if not (volume := volumes.get(str(mount["name"].value))):
            continue
        paths = {str(item["key"].value): item["path"].value for item in volume["items"].items()}
        for key, text in _config_map(volume, manifests):
            if (path := paths.get(key, key)) == only or not only:
                files[folder if only else f"{folder}/{path}"] = text
    return files


# MERGED secret_flags:
# MERGED Keeps secrets out of a command that is copied into the config, which Serve logs.


_SECRET_FLAG = re.compile(
    r"--(?:[a-z]+[-_])*(?:api[-_]?keys?|(?:hf|hub|api|auth|access)[-_]token|secret|password)"
)
_IN_SCRIPT = re.compile(
    rf"(?<!\S)({_SECRET_FLAG.pattern})(?:=|(?:[^\S\n]|\\\n)++(?!--))({WORD})", re.S
)
_ASSIGNMENT = re.compile(rf"(?<![^\s;&|])(\w++)=({WORD})", re.S)
_REFERENCE = re.compile(r"\"?\$\{?\w+\}?\"?")


def without_secrets(words: list[str], where: Field) -> list[str]:
    """Any word may be a script."""

    def drops(flag: str, value: str) -> bool:
        if "key" in flag:
            where.omit(flag, "it would lock the router out of its own engine")
        elif _REFERENCE.fullmatch(value):
            return False
        else:
            where.omit(flag, "it is a secret; give it in env, with fromEnv")
        return True

    def referred(assignment: re.Match[str]) -> str:
        name, value = assignment.groups()
        if not SECRET_NAME.search(name) or _REFERENCE.fullmatch(value):
            return assignment[0]
        where.change(f"{name} is read from the node's environment: set {name} where Ray starts")
        return "" if assignment[0] == assignment.string else f'{name}="${name}"'

    kept, rest = [], words[::-1]
    while rest:
        flag, equals, value = (word := rest.pop()).partition("=")
        has_value = equals or (rest and not rest[-1].startswith("--"))
        if (
            _SECRET_FLAG.fullmatch(flag)
            and has_value
            and drops(flag, value if equals else rest[-1])
        ):
            del rest[len(rest) - (not equals) :]
            continue
        shown = _IN_SCRIPT.sub(lambda match: "" if drops(*match.groups()) else match[0], word)
        if (shown := _ASSIGNMENT.sub(referred, shown)) or not word:
            kept.append(shown)
    return kept


# MERGED vllm_command:
# MERGED The model and flags in a vLLM command line.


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


MAX_NESTING = 4  # of shells and scripts

_SHELLS = ("sh", "bash", "dash", "zsh", "source", ".")
_NAMES_VLLM = re.compile(r"vllm\.entrypoints|vllm\W+serve")
_GPUS = ("nvidia.com/gpu", "amd.com/gpu")
_HARMLESS = ("set", "echo", "chmod", "true", "exit", "wait")


@dataclass(frozen=True)
class Pod:
    resources: Json
    env: Json
    vllm: Vllm | None = None
    command: list[str] | None = None  # of an engine other than vLLM


class _Container:
    def __init__(self, pod: Field, field: Field, manifests: Manifests) -> None:
        self.field, self.where = field, field["args"] or field["command"]
        self.image = PurePosixPath(str(field["image"].value)).name.partition(":")[0]
        self._pod, self._manifests = pod, manifests

    def rank(self) -> tuple[bool, ...]:
        """The engine is seldom alone, and need not be first."""
        line = str([self.field["command"].value, self.field["args"].value])
        limits = self.field["resources"]["limits"].entries()
        names_vllm = bool(_NAMES_VLLM.search(line))
        has_device = any("/" in name for name, _ in limits)
        return self.image != "runtime", names_vllm, has_device, "vllm" in self.image

    def read(self, is_entry: bool) -> Pod:
        field = self.field
        field["name"].take()
        env = Environment(field["env"], field["envFrom"].items(), self._manifests)
        try:
            words = [expand_kubernetes(word, env.variables) for word in self._written()]
            if not field["command"] and "vllm" in self.image:  # the image's own entry point
                words = ["vllm", "serve", *words[words[:1] == ["serve"] :]]
            run = list(self._run(Command(words, {}), env.variables, MAX_NESTING))
        except ValueError as error:
            self.where.fail(str(error))
        servers = [each for each in run if vllm_arguments(each.words) is not None]
        vllm = self._vllm(servers, run, env) if servers and is_entry else None
        command = self._own_command(words) if field["command"] and not servers else None
        return Pod(_resources(field["resources"]), env.settings, vllm, command)

    def _written(self) -> list[str]:
        return [word.verbatim() for key in ("command", "args") for word in self.field[key].items()]

    def _run(self, command: Command, variables: dict[str, str], depth: int) -> Iterator[Command]:
        """The commands that it comes to, with shells and their scripts opened."""
        if (script := self._script(command.words)) is None:
            yield from [command] if command.words else ()
            return
        if not depth:
            raise ValueError(f"its scripts call each other more than {MAX_NESTING} deep")
        for inner in commands(script, variables | command.exported):
            nested = Command(inner.words, command.exported | inner.exported)
            yield from self._run(nested, variables, depth - 1)

    def _script(self, words: list[str]) -> str | None:
        in_shell = bool(words) and PurePosixPath(words[0]).name in _SHELLS
        options = [word for word in words[1:] if re.fullmatch(r"-[a-z]*c[a-z]*", word)]
        if in_shell and options:
            return next(iter(words[words.index(options[0]) + 1 :]), "")
        path = next((word for word in words[in_shell:] if not word.startswith("-")), "")
        file = mounted_files(self._pod, self.field, self._manifests).get(path)
        if not file or (words[0] in ("source", ".") and not _NAMES_VLLM.search(str(file.value))):
            return None  # what it would set for its caller is not followed, so it is left out
        return file.verbatim()

    def _vllm(self, servers: list[Command], run: list[Command], env: Environment) -> Vllm:
        server = min(servers, key=lambda each: "--headless" in each.words)
        for other in run:
            program = PurePosixPath(other.words[other.words[0] in _SHELLS and len(other.words) > 1])
            if other is not server and program.name not in _HARMLESS:
                self.where.omit(
                    program.name.replace(UNKNOWN, "$"),
                    "Sluice runs one vLLM command, and joins workers to it itself",
                )
        env.export(server.exported, self.where)
        return read_vllm(vllm_arguments(server.words) or [], self.where)

    def _own_command(self, words: list[str]) -> list[str]:
        line = "\n".join(words)
        if UNKNOWN in line:  # kept as written, for a shell to expand
            if PurePosixPath(words[0]).name not in _SHELLS:
                self.where.change("only a shell would fill in its variables; wrap it in sh -c")
            words = [re.sub(r"\$\(([A-Z_][A-Z\d_]*)\)", r"${\1}", w) for w in self._written()]
        joined = UNKNOWN.join(without_secrets(words, self.where))
        for flag, value in (("port", r"\d+"), ("host", r"[\w.:]+")):
            joined = re.sub(rf"(--{flag}[=\s\0]+[\"']?){value}", rf"\g<1>{{{flag}}}", joined)
        return joined.split(UNKNOWN)


def read_pod(template: Field, manifests: Manifests, is_entry: bool) -> tuple[Pod, Field]:
    """Also where its command is."""
    pod = template["spec"]
    containers = [_Container(pod, each, manifests) for each in pod["containers"].items()]
    if not containers:
        pod["containers"].fail("needs at least one container")
    engine = max(containers, key=_Container.rank)
    for other in containers:
        if other is not engine:
            other.field.leave("it is a sidecar, not the engine")
    read = engine.read(is_entry)
    for each in pod["initContainers"].items():
        _leave_init_container(each, read.vllm)
    return read, engine.where


def _leave_init_container(container: Field, vllm: Vllm | None) -> None:
    """A downloader's source is the real model, where the command has only the folder it fills."""
    line = " ".join(str(w.value) for key in ("command", "args") for w in container[key].items())
    flags = dict(re.findall(r"--(source|output[-_]dir)[= ]+[\"']?([^\s\"']+)", line))
    source, folder = flags.get("source", ""), flags.get("output-dir") or flags.get("output_dir")
    if not (vllm and folder and folder.rstrip("/") == vllm.model.rstrip("/")):
        container.leave("Sluice runs nothing before an engine")
    elif "://" in source.removeprefix("hf://") or "$" in source or not source:
        container.leave(f"Sluice cannot fetch from there: put the model at {folder} on every node")
    else:
        vllm.served_names = vllm.served_names or [vllm.model]
        vllm.model = source.removeprefix("hf://")
        container.leave(f"vLLM downloads {vllm.model} itself")


def _resources(resources: Field) -> Json:
    limits, requests = resources["limits"], resources["requests"]
    gpus = {each[name].quantity() for each in (limits, requests) for name in _GPUS if each[name]}
    cpu, cpus = requests["cpu"] or limits["cpu"], None
    if cpu:
        if limits["cpu"].value == cpu.value:
            limits["cpu"].take()
        cpus = _cpus(cpu)
    return without_empty({"gpus": max(gpus, default=None), "cpus": cpus})


def _cpus(field: Field) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)(m?)", field.text())):
        field.fail("should be a number of CPUs, such as 2 or 500m")
    asked = float(match[1]) / (1000 if match[2] else 1)
    if (cpus := math.ceil(asked) if asked >= 1 else max(asked, MIN_CPUS)) != asked:
        field.change(f"Ray reserves whole CPUs or part of one, so it is {cpus}")
    return cpus
