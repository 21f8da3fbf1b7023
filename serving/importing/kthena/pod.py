"""Finds the engine in a pod template, and what it needs."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from serving.config.role import CPU_SLIVER
from serving.importing.draft import Json, without_empty
from serving.importing.fields import Field
from serving.importing.kthena.environment import Environment, mounted_files
from serving.importing.kthena.secret_flags import without_secrets
from serving.importing.kthena.shell import UNKNOWN, Command, commands, expand_kubernetes
from serving.importing.kthena.vllm_command import Vllm, read_vllm, vllm_arguments
from serving.importing.manifests import Manifests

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
    if (cpus := math.ceil(asked) if asked >= 1 else max(asked, CPU_SLIVER)) != asked:
        field.change(f"Ray reserves whole CPUs or part of one, so it is {cpus}")
    return cpus
