"""Reads a Kubernetes pod template: finds the engine, and its command, environment and resources."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from serving.config.role import MIN_CPUS
from serving.importing.argv import VllmSettings, has_vllm_flags, read_vllm, vllm_arguments
from serving.importing.draft import Json, without_empty
from serving.importing.environment import Environment, config_map_data
from serving.importing.secrets import Secrets
from serving.importing.shell import UNKNOWN, Command, commands, expand_kubernetes
from serving.importing.source import Field, Manifests

MAX_NESTING = 4  # of shells and scripts that call each other

_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "source")
_MENTIONS_VLLM = re.compile(r"vllm[./]entrypoints|(?i:vllm)\w*+\W+serve\b")
# Images that examples use in place of an engine. Only these may become a simulated one.
_PLACEHOLDER_IMAGE = re.compile(r"nginx|busybox|pause|podinfo|.*inference-sim|.*mocker.*")
_GPU_RESOURCE = re.compile(r"(nvidia|amd)\.com/gpu|nvidia\.com/mig-.+")
# These are dropped without a note.
_HARMLESS_PROGRAMS = ("set", "echo", "chmod", "true", "exit", "wait", "sleep", "test", "[", "[[")


@dataclass(frozen=True)
class Pod:
    """The engine of a pod template, in the config's terms."""

    resources: Json
    env: Json
    vllm: VllmSettings | None  # only for an entry that runs vLLM
    command: list[str] | None  # only for an engine other than vLLM
    command_field: Field  # takes the notes about the command


def read_pod(
    template: Field, manifests: Manifests, secrets: Secrets, entry: Pod | None = None
) -> Pod:
    """Read the engine's container in a pod template, and leave out all the others.

    For a worker, give its `entry`. An entry with neither `vllm` nor `command` is a placeholder.
    """
    spec = template["spec"]
    containers = [_Container(spec, each, manifests, secrets) for each in spec["containers"].items()]
    if not containers:
        spec["containers"].fail("needs at least one container")
    engine = max(containers, key=_Container.engine_signs)
    for other in containers:
        if other is not engine:
            other.field.leave_out("it is a sidecar, not the engine")
    pod = engine.read(entry)
    for each in spec["initContainers"].items():
        _read_init_container(each, pod.vllm, secrets)
    return pod


class _Container:
    """One container of a pod template, which may be the engine."""

    def __init__(
        self, pod_spec: Field, field: Field, manifests: Manifests, secrets: Secrets
    ) -> None:
        self.field = field
        self._command_field = field["args"] or field["command"]
        image = str(field["image"].value).lower()
        self._image_name = re.split("[:@]", PurePosixPath(image).name)[0]
        self._is_placeholder = bool(_PLACEHOLDER_IMAGE.fullmatch(self._image_name))
        self._has_vllm_image = "vllm" in image and not self._is_placeholder
        self._pod_spec = pod_spec
        self._manifests = manifests
        self._secrets = secrets

    def engine_signs(self) -> tuple[bool, ...]:
        """Return the signs that this container is the engine, strongest first, to rank it by."""
        line = str([self.field["command"].value, self.field["args"].value])
        limits = self.field["resources"]["limits"].entries()
        is_kthena_sidecar = self._image_name == "runtime" and not self._has_vllm_image
        mentions_vllm = bool(_MENTIONS_VLLM.search(line))
        has_device = any("/" in name for name, _ in limits)  # such as nvidia.com/gpu
        return (
            mentions_vllm,
            has_device,
            self._has_vllm_image,
            not is_kthena_sidecar,
            not self._is_placeholder,
        )

    def read(self, entry: Pod | None) -> Pod:
        """Read this container as the engine: as an entry, or as a worker of this `entry`."""
        field = self.field
        field["name"].take()
        env = Environment(field["env"], field["envFrom"].items(), self._manifests, self._secrets)
        resources = _resources(field["resources"])
        try:
            words = [expand_kubernetes(word, env.variables) for word in self._written_words()]
            run = self._all_commands(words, env.variables)
        except ValueError as error:
            self._command_field.fail(str(error))
        for each in run:
            self._secrets.note_command(each.words)
            for name, value in each.exported.items():
                self._secrets.note_variable(name, value)
        servers = [each for each in run if vllm_arguments(each.words) is not None]
        vllm = command = None
        if entry:
            if entry.command and field["command"]:
                command = self._other_engine_command(env)
            elif entry.command:
                field["args"].leave_out("with no command of its own, it runs its entry's")
        elif servers:
            vllm = self._read_vllm(servers, run, env)
        elif field["command"]:
            self._check_runs_no_vllm(words, run)
            command = self._other_engine_command(env)
        elif resources.get("gpus") or not self._is_placeholder:
            field["image"].fail(
                "cannot tell which engine this image starts; write out the container's command"
            )
        return Pod(resources, env.settings(), vllm, command, self._command_field)

    def _written_words(self) -> list[str]:
        return [word.verbatim() for key in ("command", "args") for word in self.field[key].items()]

    def _all_commands(self, words: list[str], variables: dict[str, str]) -> list[Command]:
        """Return the commands that the container runs, with vLLM's server written out."""
        has_command = bool(self.field["command"])
        if not has_command and len(words) == 1 and _MENTIONS_VLLM.search(words[0]):
            words = ["sh", "-c", *words]  # the image's entry point must be a shell
        run = list(self._commands_run(Command(words, {}), variables, MAX_NESTING))
        if self._is_placeholder or any(vllm_arguments(each.words) is not None for each in run):
            return run
        if not has_command and (self._has_vllm_image or has_vllm_flags(words)):
            return [Command(_as_vllm_server(words), {})]  # the image's own entry point
        if run and (arguments := self._wrapper_arguments(run[-1].words)):
            self._command_field.note_change(
                "its script is not in these files, and is taken to pass its arguments to vLLM"
            )
            run[-1] = Command(_as_vllm_server(arguments), run[-1].exported)
        return run

    def _wrapper_arguments(self, words: list[str]) -> list[str]:
        """Return what a command gives to a script in the image, if those are vLLM's arguments."""
        arguments = words[2:] if PurePosixPath(words[0]).name in _SHELLS else words[1:]
        names_model = arguments[:1] == ["serve"] or any(
            word.partition("=")[0] == "--model" for word in arguments
        )
        are_for_vllm = has_vllm_flags(arguments) or (names_model and self._has_vllm_image)
        return arguments if are_for_vllm and _program_name(words).endswith(".sh") else []

    def _check_runs_no_vllm(self, words: list[str], run: list[Command]) -> None:
        """Fail if the container may well start vLLM, though no command that does so was found."""
        files = self._mounted_files()
        used = {word for each in (words, *(c.words for c in run)) for word in each if word in files}
        text = " ".join([*words, *(str(files[path].value) for path in used)])
        runs_script = any(_program_name(each.words).endswith((".sh", UNKNOWN)) for each in run[-1:])
        if _MENTIONS_VLLM.search(text) or (self._has_vllm_image and runs_script):
            self._command_field.fail(
                "cannot tell how it starts vLLM; write the command out as vllm serve MODEL FLAGS, "
                "or add the ConfigMap that holds its shell script"
            )

    def _commands_run(
        self, command: Command, variables: dict[str, str], depth_left: int
    ) -> Iterator[Command]:
        """Yield the commands that this one comes to, looking inside shells and their scripts."""
        command = _with_leading_variables(command)
        found = self._script_of(command.words)
        if found is None:
            if command.words:
                yield command
            return
        if depth_left == 0:
            raise ValueError(f"its scripts call each other more than {MAX_NESTING} deep")
        script, arguments = found
        environment = variables | command.exported
        for inner in commands(script, environment, arguments, self._secrets.note_variable):
            nested = Command(inner.words, command.exported | inner.exported)
            yield from self._commands_run(nested, variables, depth_left - 1)

    def _script_of(self, words: list[str]) -> tuple[str, list[str]] | None:
        """Return the script that a command runs, from `sh -c` or a mounted file, and its arguments.

        The shell or the file may come after a wrapper, such as `tini --`.
        """
        if words[:1] == ["eval"]:
            return " ".join(words[1:]), []
        files = self._mounted_files()
        # `cd` is not followed, so a script in the working folder goes by its name.
        files |= {f"./{PurePosixPath(path).name}": file for path, file in files.items()}
        in_shell = False
        for position, word in enumerate(words):
            rest = words[position + 1 :]
            if in_shell and re.fullmatch(r"-[a-z]*c[a-z]*", word):
                script, *after = (rest[1:] if rest[:1] == ["--"] else rest) or [""]
                return script, after[1:]  # the first is the script's name, $0
            is_run = position == 0 or in_shell or words[position - 1] == "--"
            file = files.get(word) or (in_shell and files.get(f"./{word}"))
            if is_run and file and not word.endswith(".py"):
                is_sourced = words[0] in ("source", ".")
                if is_sourced and not _MENTIONS_VLLM.search(str(file.value)):
                    return None  # the variables that it sets are not followed, so it gets a note
                return file.verbatim(), rest
            if in_shell and word.endswith(".sh"):
                return None  # the rest are that script's arguments
            in_shell |= PurePosixPath(word).name in (*_SHELLS, "su") or (word, position) == (".", 0)
        return None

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
            for key, text in config_map_data(ref, self._manifests).items():
                path = paths.get(key, key)
                if not sub_path:
                    files[f"{mount_path}/{path}"] = text
                elif path == sub_path:
                    files[mount_path] = text
        return files

    def _read_vllm(
        self, servers: list[Command], run: list[Command], env: Environment
    ) -> VllmSettings:
        """Translate the vLLM command that serves requests, and note the others that are run."""
        server = min(servers, key=lambda each: "--headless" in each.words)  # a worker's is headless
        for other in run:
            program = _program_name(other.words)
            if other is not server and program not in _HARMLESS_PROGRAMS:
                is_secret = self._secrets.is_secret(program)
                self._command_field.leave_out_part(
                    "a command" if is_secret else program.replace(UNKNOWN, "$"),
                    "Sluice runs one vLLM command, and joins workers to it itself",
                )
        env.export(server.exported, self._command_field)
        arguments = vllm_arguments(server.words) or []
        return read_vllm(arguments, self._command_field, self._secrets, self._mounted_files())

    def _other_engine_command(self, env: Environment) -> list[str]:
        """Return the command for a role's `command`: with `{port}` and `{host}`, and no secrets."""
        left_to_shell = {
            name: f"${{{name}}}"
            for name, value in env.variables.items()
            if UNKNOWN in value or self._secrets.is_secret(value)
        }
        written = self._written_words()
        words = [expand_kubernetes(word, env.variables | left_to_shell) for word in written]
        needs_shell = any(f"$({name})" in word for name in left_to_shell for word in written)
        if needs_shell and not any(PurePosixPath(word).name in _SHELLS for word in words):
            self._command_field.note_change(
                "only a shell would fill in its variables; wrap it in sh -c"
            )
        # Joined, so that one pattern finds a flag's value in the same word or in the next.
        joined = "\0".join(self._secrets.removed_from(words, self._command_field))
        for flag, value in (("port", r"\d+"), ("host", r"[\w.:]+")):
            joined = re.sub(rf"(--{flag}[=\s\0]+[\"']?){value}", rf"\g<1>{{{flag}}}", joined)
        return joined.split("\0")


def _with_leading_variables(command: Command) -> Command:
    """Move what `env NAME=value ...` sets from a command's words to its environment."""
    words, exported = list(command.words), dict(command.exported)
    if words and PurePosixPath(words[0]).name == "env":
        del words[0]
        while words and re.match(r"\w+=", words[0]):
            name, _, exported[name] = words.pop(0).partition("=")
    return Command(words, exported)


def _as_vllm_server(arguments: list[str]) -> list[str]:
    return ["vllm", "serve", *(arguments[1:] if arguments[:1] == ["serve"] else arguments)]


def _program_name(words: list[str]) -> str:
    """Return the file name of a command's program or, if that is a shell, of its script."""
    runs_script = (words[0] == "." or PurePosixPath(words[0]).name in _SHELLS) and len(words) > 1
    return PurePosixPath(words[1] if runs_script else words[0]).name


def _read_init_container(container: Field, vllm: VllmSettings | None, secrets: Secrets) -> None:
    """Leave out an init container. If it downloads vLLM's model, have vLLM download that instead.

    With such a downloader, vLLM's own command names only the folder that it fills.
    """
    line = " ".join(str(w.value) for key in ("command", "args") for w in container[key].items())
    flags = dict(re.findall(r"--(source|output[-_]dir)[= ]+[\"']?([^\s\"']+)", line))
    source = flags.get("source", "")
    folder = flags.get("output-dir") or flags.get("output_dir")
    if not (vllm and folder and folder.rstrip("/") == vllm.model.rstrip("/")):
        container.leave_out("Sluice runs nothing before an engine")
    elif (
        "://" in source.removeprefix("hf://")
        or "$" in source
        or not source
        or secrets.is_secret(source)
    ):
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
        amount.quantity()
        for each in (limits, requests)
        for _, amount in each.entries()
        if amount and _GPU_RESOURCE.fullmatch(str(amount.path[-1]))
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
