"""Finds the resources in some files: bare, in a List, in a ConfigMap or in Helm values."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from serving.config.documents import ConfigError, ParseAllowance, parse_documents, read_documents
from serving.importing.fields import Field, Note, Source

PICKER_CONFIG = "EndpointPickerConfig"
KINDS = (
    *(PICKER_CONFIG, "InferencePool", "InferenceObjective", "InferenceModelRewrite"),
    *("InferenceModel", "ModelServing", "AutoscalingPolicy", "AutoscalingPolicyBinding"),
    *("ModelRoute", "ModelServer", "ConfigMap"),
)

_NOT_KUBERNETES = "engines are processes on Ray's nodes, not pods"
_REASONS = {
    **dict.fromkeys(("image", "imagePullPolicy"), "Sluice runs the vLLM that is on the node"),
    **dict.fromkeys(("volumes", "volumeMounts"), "an engine sees its node's own files"),
    **dict.fromkeys(
        ("readinessProbe", "livenessProbe", "startupProbe"), "Sluice checks /health itself"
    ),
    **dict.fromkeys(("ports", "workloadPort"), "Sluice picks a free port"),
    **dict.fromkeys(
        ("nodeSelector", "affinity", "tolerations"),
        "Ray's nodes have their own labels; use resources.nodeLabels or acceleratorType",
    ),
    **dict.fromkeys(("entryTemplate", "workerTemplate"), _NOT_KUBERNETES),
    **dict.fromkeys(("metadata", "status"), "it is for Kubernetes"),
    **dict.fromkeys(("inferenceExtension", "router", "inferencePool"), "it deploys EPP itself"),
    **dict.fromkeys(("limits", "requests"), "Sluice reserves only GPUs and CPUs"),
    "schedulerName": "Sluice places gangs itself",
    "behavior": "Sluice scales up at once and by as much as is needed, and down after one delay",
    "rateLimit": "Sluice limits tenants, not models; see tenants[].limits",
    "trafficPolicy": "Sluice retries once on another replica, and has stallTimeout",
}


class Manifests:
    def __init__(
        self, paths: Iterable[Path], read: Callable[[Path], list[Any]] = read_documents
    ) -> None:
        self._documents: list[Field] = []
        self._by_kind: defaultdict[str, list[Field]] = defaultdict(list)
        self._embedded = ParseAllowance()  # one for all, since a file can embed any number
        for path in paths:
            if not (documents := read(path)):
                raise ConfigError(f"{path} is empty")
            for document in documents:
                self._add(str(path), document)

    def __getitem__(self, kind: str) -> list[Field]:
        return self._by_kind[kind]

    def named(self, kind: str, name: str) -> Field | None:
        return next((each for each in self[kind] if name_of(each) == name), None)

    def notes(self) -> Iterator[Note]:
        """Call it last: whatever has not been read by then was left out."""
        for document in self._documents:
            if document.source.partly_read:
                document["apiVersion"].take(), document["kind"].take()
                document.leave_the_rest(_REASONS)
            elif not document.source.read:
                document.leave("Sluice has no use for this document")
            yield from sorted(document.source.notes, key=lambda note: note.kind)

    def _add(self, origin: str, value: object, default_kind: str = "") -> None:
        if not isinstance(value, dict):
            raise ConfigError(f"{origin}: a document should be a mapping, with a kind")
        kind, metadata = str(value.get("kind") or default_kind), value.get("metadata")
        name = metadata.get("name") or "" if isinstance(metadata, dict) else ""
        document = Field(Source(f"{origin}: {kind} {name}".strip(": ")), value)
        _check_spelling(kind, document)
        if kind.endswith("List") and "items" in value:
            for item in document["items"].items():
                self._add(origin, item.value, kind.removesuffix("List"))
            return
        self._documents.append(document)
        self._by_kind[kind].append(document)
        if kind == "ConfigMap":
            for key, text in document["data"].entries():
                if PICKER_CONFIG in str(text.value):
                    self._add_embedded(f"{origin}: {key}", text)
        elif not kind:
            self._add_helm_values(origin, document)

    def _add_helm_values(self, origin: str, values: Field) -> None:
        if not (epp := values["router"]["epp"] or values["inferenceExtension"]):
            values.fail("has no kind, and is not the Helm values of EPP")
        live, files = epp["pluginsConfigFile"], epp["pluginsCustomConfig"]
        if epp["pluginsConfig"]:
            self._add(f"{origin}: pluginsConfig", epp["pluginsConfig"].take(), PICKER_CONFIG)
        elif live and files and not files[live.text()]:
            live.fail("names no file under pluginsCustomConfig")
        for key, text in files.entries():
            if epp["pluginsConfig"] or live.text(key) != key:
                text.leave("it is not the config in use")
            else:
                self._add_embedded(f"{origin}: {key}", text)

    def _add_embedded(self, origin: str, text: Field) -> None:
        for document in parse_documents(text.text().encode(), origin, self._embedded):
            self._add(origin, document, PICKER_CONFIG)


def _check_spelling(kind: str, document: Field) -> None:
    """Any other kind is left out, which is no fate for a misspelt one."""
    plain = unicodedata.normalize("NFKC", kind).strip(" .").lower()
    for known in KINDS:
        if plain == known.lower() and kind != known:
            document["kind"].fail(f"should be written {known}")


def name_of(resource: Field) -> str:
    return resource["metadata"]["name"].text()
