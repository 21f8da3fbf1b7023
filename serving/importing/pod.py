"""Reads a Kubernetes pod template: finds the engine, and its command, environment and resources."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from router.config.secrets import SECRET_NAME
from serving.config.role import MIN_CPUS
from serving.importing.argv import VllmSettings, read_vllm, vllm_arguments, without_secrets
from serving.importing.draft import Json, without_empty
from serving.importing.shell import UNKNOWN, Command, commands, expand_kubernetes
from serving.importing.source import Field, Manifests

MAX_NESTING = 4  # of shells and scripts that call each other

_SHELLS = ("sh", "bash", "dash", "zsh", "source", ".")
_MENTIONS_VLLM = re.compile(r"vllm\.entrypoints|vllm\W+serve")
_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
_HARMLESS_PROGRAMS = ("set", "echo", "chmod", "true", "exit", "wait")  # dropped without a note

# Kthena gives these to each pod, so their values are known only when it runs.
_KTHENA_VARIABLES = dict.fromkeys(("GROUP_SIZE", "WORKER_INDEX", "ENTRY_ADDRESS"), UNKNOWN)
_SET_BY_SLUICE = {
    *_KTHENA_VARIABLES,
    *("VLLM_HOST_IP", "VLLM_API_KEY", "SLUICE_ENGINE_KEY", "CUDA_VISIBLE_DEVICES"),
    *("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"),
}
_PLACEHOLDER = re.compile(r"\$\{?(\w+)\}?")  # a value such as ${HF_TOKEN}, left for a user to fill


@dataclass(frozen=True)
class Pod:
    """The engine of a pod template, in the config's terms."""

    resources: Json
    env: Json
    vllm: VllmSettings | None  # only for an entry that runs vLLM
    command: list[str] | None  # only for an engine other than vLLM
    command_field: Field  # takes the notes about the command


def read_pod(template: Field, manifests: Manifests, is_entry: bool) -> Pod:
    """Read the engine's container in a pod template, and leave out all the others."""
    spec = template["spec"]
    containers = [_Container(spec, each, manifests) for each in spec["containers"].items()]
    if not containers:
        spec["containers"].fail("needs at least one container")
    engine = max(containers, key=_Container.engine_signs)
    for other in containers:
        if other is not engine:
            other.field.leave_out("it is a sidecar, not the engine")
    pod = engine.read(is_entry)
    for each in spec["initContainers"].items():
        _read_init_container(each, pod.vllm)
    return pod


class _Container:
    """One container of a pod template, which may be the engine."""

    def __init__(self, pod_spec: Field, field: Field, manifests: Manifests) -> None:
        self.field = field
        self._command_field = field["args"] or field["command"]
        self._image = PurePosixPath(str(field["image"].value)).name.partition(":")[0]
        self._pod_spec = pod_spec
        self._manifests = manifests

    def engine_signs(self) -> tuple[bool, ...]:
        """Return the signs that this container is the engine, strongest first, to rank it by."""
        line = str([self.field["command"].value, self.field["args"].value])
        limits = self.field["resources"]["limits"].entries()
        is_kthena_sidecar = self._image == "runtime"
        mentions_vllm = bool(_MENTIONS_VLLM.search(line))
        has_device = any("/" in name for name, _ in limits)  # such as nvidia.com/gpu
        return not is_kthena_sidecar, mentions_vllm, has_device, "vllm" in self._image

    def read(self, is_entry: bool) -> Pod:
        """Read this container as the engine."""
        field = self.field
        field["name"].take()
        env = Environment(field["env"], field["envFrom"].items(), self._manifests)
        try:
            words = [expand_kubernetes(word, env.variables) for word in self._written_words()]
            if not field["command"] and "vllm" in self._image:  # the image's own entry point
                arguments = words[1:] if words[:1] == ["serve"] else words
                words = ["vllm", "serve", *arguments]
            run = list(self._commands_run(Command(words, {}), env.variables, MAX_NESTING))
        except ValueError as error:
            self._command_field.fail(str(error))
        servers = [each for each in run if vllm_arguments(each.words) is not None]
        vllm = self._read_vllm(servers, run, env) if servers and is_entry else None
        command = self._other_engine_command(words) if field["command"] and not servers else None
        return Pod(_resources(field["resources"]), env.settings, vllm, command, self._command_field)

    def _written_words(self) -> list[str]:
        return [word.verbatim() for key in ("command", "args") for word in self.field[key].items()]

    def _commands_run(
        self, command: Command, variables: dict[str, str], depth_left: int
    ) -> Iterator[Command]:
        """Yield the commands that this one comes to, looking inside shells and their scripts."""
        script = self._script_of(command.words)
        if script is None:
            if command.words:
                yield command
            return
        if depth_left == 0:
            raise ValueError(f"its scripts call each other more than {MAX_NESTING} deep")
        for inner in commands(script, variables | command.exported):
            nested = Command(inner.words, command.exported | inner.exported)
            yield from self._commands_run(nested, variables, depth_left - 1)

    def _script_of(self, words: list[str]) -> str | None:
        """Return the script that a command runs, from `sh -c` or a mounted file, or None."""
        is_shell = bool(words) and PurePosixPath(words[0]).name in _SHELLS
        c_options = [word for word in words[1:] if re.fullmatch(r"-[a-z]*c[a-z]*", word)]
        if is_shell and c_options:
            after_option = words[words.index(c_options[0]) + 1 :]
            return after_option[0] if after_option else ""
        candidates = words[1:] if is_shell else words
        path = next((word for word in candidates if not word.startswith("-")), "")
        file = self._mounted_files().get(path)
        if not file:
            return None
        if words[0] in ("source", ".") and not _MENTIONS_VLLM.search(str(file.value)):
            return None  # the variables that it sets are not followed, so it must get a note
        return file.verbatim()

    def _mounted_files(self) -> dict[str, Field]:
        """Return the files that the manifests' ConfigMaps mount, by path in the container."""
        volumes = self._pod_spec["volumes"].items()
        config_maps = {str(each["name"].value): each["configMap"] for each in volumes}
        files = {}
        for mount in self.field["volumeMounts"].items():
            mount_path = str(mount["mountPath"].value).rstrip("/")
            sub_path = mount["subPath"].value
            ref = config_maps.get(str(mount["name"].value))
            if not ref:
                continue
            paths = {str(item["key"].value): item["path"].value for item in ref["items"].items()}
            for key, text in _config_map_data(ref, self._manifests).items():
                path = paths.get(key, key)
                if not sub_path:
                    files[f"{mount_path}/{path}"] = text
                elif path == sub_path:
                    files[mount_path] = text
        return files

    def _read_vllm(
        self, servers: list[Command], run: list[Command], env: "Environment"
    ) -> VllmSettings:
        """Translate the vLLM command that serves requests, and note the others that are run."""
        server = min(servers, key=lambda each: "--headless" in each.words)  # a worker's is headless
        for other in run:
            program = _program_name(other.words)
            if other is not server and program not in _HARMLESS_PROGRAMS:
                self._command_field.leave_out_part(
                    program.replace(UNKNOWN, "$"),
                    "Sluice runs one vLLM command, and joins workers to it itself",
                )
        env.export(server.exported, self._command_field)
        return read_vllm(vllm_arguments(server.words) or [], self._command_field)

    def _other_engine_command(self, words: list[str]) -> list[str]:
        """Return the command for a role's `command`: with `{port}` and `{host}`, and no secrets."""
        if any(UNKNOWN in word for word in words):  # keep its variables, for a shell to fill in
            if PurePosixPath(words[0]).name not in _SHELLS:
                self._command_field.note_change(
                    "only a shell would fill in its variables; wrap it in sh -c"
                )
            words = [re.sub(r"\$\(([A-Z_][A-Z\d_]*)\)", r"${\1}", w) for w in self._written_words()]
        # Joined, so that one pattern finds a flag's value in the same word or in the next.
        joined = "\0".join(without_secrets(words, self._command_field))
        for flag, value in (("port", r"\d+"), ("host", r"[\w.:]+")):
            joined = re.sub(rf"(--{flag}[=\s\0]+[\"']?){value}", rf"\g<1>{{{flag}}}", joined)
        return joined.split("\0")


class Environment:
    """A container's environment variables, from its `env` and `envFrom`."""

    def __init__(self, env: Field, env_from: list[Field], manifests: Manifests) -> None:
        self.variables: dict[str, str] = dict(_KTHENA_VARIABLES)  # to fill in the command with
        self.settings: Json = {}  # to write as `env` in the config
        for each in env_from:
            self._add_config_map(each, manifests)
        for entry in env.items():
            self._add_entry(entry, manifests)

    def export(self, variables: Mapping[str, str], where: Field) -> None:
        """Set more variables, such as those that a script exports."""
        for name, value in variables.items():
            self._set(name, value, where)

    def _add_config_map(self, source: Field, manifests: Manifests) -> None:
        if data := _config_map_data(source["configMapRef"], manifests):
            prefix = source["prefix"].text("")
            self.export({prefix + key: value.verbatim() for key, value in data.items()}, source)
        else:
            source.leave_out("what it holds is not in these files")

    def _add_entry(self, entry: Field, manifests: Manifests) -> None:
        name = entry["name"].text()
        source = entry["valueFrom"]
        if source.take() and source["secretKeyRef"] and name not in _SET_BY_SLUICE:
            self.variables[name] = UNKNOWN
            self._read_from_node(name, name, entry)
        else:
            self._set(name, self._value_of(entry, manifests), entry)

    def _value_of(self, entry: Field, manifests: Manifests) -> str:
        """Return the value of an item of `env`, or `UNKNOWN` if it is not in the manifests."""
        source = entry["valueFrom"]
        if ref := source["configMapKeyRef"]:
            found = _config_map_data(ref, manifests).get(ref["key"].text())
            return found.verbatim() if found else UNKNOWN
        if source:
            return UNKNOWN
        try:
            return expand_kubernetes(entry["value"].verbatim(""), self.variables)
        except ValueError as error:
            entry.fail(str(error))

    def _set(self, name: str, value: str, where: Field) -> None:
        self.variables[name] = _KTHENA_VARIABLES.get(name, value)
        self.settings.pop(name, None)
        if name in _SET_BY_SLUICE:
            where.leave_out_part(name, "Sluice sets it for each engine")
        elif UNKNOWN in value:
            where.leave_out_part(name, "its value is known only when the pod runs")
        elif placeholder := _PLACEHOLDER.fullmatch(value):
            self._read_from_node(name, placeholder[1], where)
        elif value and SECRET_NAME.search(name):  # Serve logs the config
            self.variables[name] = UNKNOWN  # or a command's copy of it would be written out
            self._read_from_node(name, name, where)
        else:
            self.settings[name] = value
            if name.endswith("_SOCKET_IFNAME"):
                where.note_change(f"{name} now names an interface of the node, not of a pod")

    def _read_from_node(self, name: str, variable: str, where: Field) -> None:
        """Make `name` take its value from `variable` in the environment of the engine's node."""
        self.settings[name] = {"fromEnv": variable}
        where.note_change(
            f"{name} is read from the node's environment: set {variable} where Ray starts"
        )


def _config_map_data(ref: Field, manifests: Manifests) -> dict[str, Field]:
    """Return the data of the ConfigMap that `ref` names, or nothing if it is not in the files."""
    config_map = manifests.named("ConfigMap", ref["name"].text()) if ref else None
    return dict(config_map["data"].entries()) if config_map else {}


def _program_name(words: list[str]) -> str:
    """Return the file name of a command's program or, if that is a shell, of its script."""
    runs_script = words[0] in _SHELLS and len(words) > 1
    return PurePosixPath(words[1] if runs_script else words[0]).name


def _read_init_container(container: Field, vllm: VllmSettings | None) -> None:
    """Leave out an init container. If it downloads vLLM's model, have vLLM download that instead.

    With such a downloader, vLLM's own command names only the folder that it fills.
    """
    line = " ".join(str(w.value) for key in ("command", "args") for w in container[key].items())
    flags = dict(re.findall(r"--(source|output[-_]dir)[= ]+[\"']?([^\s\"']+)", line))
    source = flags.get("source", "")
    folder = flags.get("output-dir") or flags.get("output_dir")
    if not (vllm and folder and folder.rstrip("/") == vllm.model.rstrip("/")):
        container.leave_out("Sluice runs nothing before an engine")
    elif "://" in source.removeprefix("hf://") or "$" in source or not source:
        container.leave_out(
            f"Sluice cannot fetch from there: put the model at {folder} on every node"
        )
    else:
        vllm.served_names = vllm.served_names or [vllm.model]
        vllm.model = source.removeprefix("hf://")
        container.leave_out(f"vLLM downloads {vllm.model} itself")


def _resources(resources: Field) -> Json:
    """Return a container's GPUs and CPUs as a role's `resources`."""
    limits = resources["limits"]
    requests = resources["requests"]
    gpus = [
        each[name].quantity()
        for each in (limits, requests)
        for name in _GPU_RESOURCES
        if each[name]
    ]
    cpu = requests["cpu"] or limits["cpu"]
    if cpu and limits["cpu"].value == cpu.value:
        limits["cpu"].take()  # a limit that equals the request needs no note
    return without_empty({"gpus": max(gpus, default=None), "cpus": _cpus(cpu) if cpu else None})


def _cpus(field: Field) -> float:
    """Return a Kubernetes amount of CPU, rounded up to one that Ray can reserve."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)(m?)", field.text())
    if not match:
        field.fail("should be a number of CPUs, such as 2 or 500m")
    asked = float(match[1]) / (1000 if match[2] else 1)
    cpus = math.ceil(asked) if asked >= 1 else max(asked, MIN_CPUS)
    if cpus != asked:
        field.note_change(f"Ray reserves whole CPUs or part of one, so it is {cpus}")
    return cpus
