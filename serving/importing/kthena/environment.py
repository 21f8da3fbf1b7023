"""A container's environment."""

import re
from collections.abc import Iterator, Mapping

from router.secrets import SECRET_NAME
from serving.importing.draft import Json
from serving.importing.fields import Field
from serving.importing.kthena.shell import UNKNOWN, expand_kubernetes
from serving.importing.manifests import Manifests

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
