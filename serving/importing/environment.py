"""Reads a container's variables: to fill in its command with, and to write as a role's `env`."""

import re
from collections.abc import Mapping

from serving.importing.draft import Json
from serving.importing.secrets import Secrets
from serving.importing.shell import UNKNOWN, expand_kubernetes
from serving.importing.source import Field, Manifests

# Kthena gives these to each pod, so their values are known only when it runs.
_KTHENA_VARIABLES = dict.fromkeys(("GROUP_SIZE", "WORKER_INDEX", "ENTRY_ADDRESS"), UNKNOWN)
_SET_BY_SLUICE = {
    *_KTHENA_VARIABLES,
    *("VLLM_HOST_IP", "VLLM_API_KEY", "SLUICE_ENGINE_KEY", "CUDA_VISIBLE_DEVICES"),
    *("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"),
}
_PLACEHOLDER = re.compile(r"\$\{?([A-Z_][A-Z\d_]*)\}?")  # such as ${HF_TOKEN}, for a user to fill


class Environment:
    """A container's environment variables, from its `env` and `envFrom`."""

    def __init__(
        self, env: Field, env_from: list[Field], manifests: Manifests, secrets: Secrets
    ) -> None:
        self.variables: dict[str, str] = dict(_KTHENA_VARIABLES)  # to fill in the command with
        # Each value, or None for one from a Secret, and where it is given.
        self._written: dict[str, tuple[str | None, Field]] = {}
        self._secrets = secrets
        for each in env_from:
            self._add_config_map(each, manifests)
        for entry in env.items():
            self._add_entry(entry, manifests)

    def export(self, variables: Mapping[str, str], where: Field) -> None:
        """Set more variables, such as those that a script exports."""
        for name, value in variables.items():
            self._set(name, value, where)

    def settings(self) -> Json:
        """Return the config's `env`. Call it last: a command may show a value to be secret."""
        settings: Json = {}
        for name, (value, where) in self._written.items():
            placeholder = _PLACEHOLDER.fullmatch(value or "")
            if name in _SET_BY_SLUICE:
                where.leave_out_part(name, "Sluice sets it for each engine")
            elif value and UNKNOWN in value:
                where.leave_out_part(name, "its value is known only when the pod runs")
            elif value is None or placeholder or self._secrets.is_secret(value):
                variable = placeholder[1] if placeholder else name
                settings[name] = {"fromEnv": variable}
                where.note_change(
                    f"{name} is read from the node's environment: set {variable} where Ray starts"
                )
            else:
                settings[name] = value
                if name.endswith("_SOCKET_IFNAME"):
                    where.note_change(f"{name} now names an interface of the node, not of a pod")
        return settings

    def _add_config_map(self, source: Field, manifests: Manifests) -> None:
        if data := config_map_data(source["configMapRef"], manifests):
            prefix = source["prefix"].text("")
            self.export({prefix + key: value.verbatim() for key, value in data.items()}, source)
        else:
            source.leave_out("what it holds is not in these files")

    def _add_entry(self, entry: Field, manifests: Manifests) -> None:
        name = entry["name"].text()
        source = entry["valueFrom"]
        if source.take() and source["secretKeyRef"]:
            self.variables[name] = UNKNOWN
            self._written[name] = None, entry
        else:
            self._set(name, self._value_of(entry, manifests), entry)

    def _value_of(self, entry: Field, manifests: Manifests) -> str:
        """Return the value of an item of `env`, or `UNKNOWN` if it is not in the manifests."""
        source = entry["valueFrom"]
        if ref := source["configMapKeyRef"]:
            found = config_map_data(ref, manifests).get(ref["key"].text())
            value = found.verbatim() if found else UNKNOWN
            self._secrets.note_variable(ref["key"].text(), value)
            return value
        if source:
            return UNKNOWN
        try:
            return expand_kubernetes(entry["value"].verbatim(""), self.variables)
        except ValueError as error:
            entry.fail(str(error))

    def _set(self, name: str, value: str, where: Field) -> None:
        self.variables[name] = _KTHENA_VARIABLES.get(name, value)
        self._written[name] = value, where
        self._secrets.note_variable(name, value)


def config_map_data(ref: Field, manifests: Manifests) -> dict[str, Field]:
    """Return the data of the ConfigMap that `ref` names, or nothing if it is not in the files."""
    config_map = manifests.named("ConfigMap", ref["name"].text()) if ref else None
    return dict(config_map["data"].entries()) if config_map else {}
