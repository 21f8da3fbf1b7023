"""A cursor into a document that remembers what has been read, so the rest can be reported."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from policies.settings import KeyPath, format_path, parse_duration, parse_quantity, suggest
from serving.config.file import ConfigError, ParseBudget, parse_documents, read_documents

Value = TypeVar("Value")

NO_SUCH_SETTING = "Sluice has no such setting"


@dataclass(frozen=True)
class Note:
    source: str
    path: str
    kind: Literal["left out", "changed"]
    reason: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.source, self.path, self.kind, self.reason)))


@dataclass
class Source:
    name: str
    notes: list[Note] = field(default_factory=list)
    read: set[KeyPath] = field(default_factory=set)
    partly_read: set[KeyPath] = field(default_factory=set)


@dataclass(frozen=True)
class Field:
    """One that is absent has the value None, as do all below it."""

    source: Source
    value: Any
    path: KeyPath = ()

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Field":
        return Field(self.source, self._shaped(dict, "a mapping").get(key), (*self.path, key))

    def entries(self) -> list[tuple[str, "Field"]]:
        return [(composed(str(key)), self[key]) for key in self._shaped(dict, "a mapping")]

    def items(self) -> list["Field"]:
        listed = enumerate(self._shaped(list, "a list"))
        return [Field(self.source, item, (*self.path, index)) for index, item in listed]

    def take(self) -> Any:
        self.source.read.add(self.path)
        self.source.partly_read.update(self.path[:length] for length in range(len(self.path)))
        return self.value

    def text(self, default: str | None = None) -> str:
        return composed(self.verbatim(default))

    def verbatim(self, default: str | None = None) -> str:
        """For what goes to a program, where it may name a file."""
        if isinstance(self.value, dict | list):
            self.fail("should be text")
        return self._read(lambda v: str(v).lower() if isinstance(v, bool) else str(v), default)

    def one_of(self, *choices: str) -> str:
        """The first is the default."""
        if (chosen := self.text(choices[0])) not in choices:
            self.fail(f"{chosen!r} is not known; {suggest(chosen, choices)}")
        return chosen

    def integer(self, default: int | None = None) -> int:
        return self._read(lambda value: int(str(value)), default, "should be a whole number")

    def number(self, default: float | None = None) -> float:
        return self._read(_finite, default, "should be a number")

    def flag(self) -> bool:
        return self.one_of("false", "true") == "true"

    def quantity(self, default: float | None = None) -> float:
        return self._read(parse_quantity, default)

    def amount(self) -> float:
        """A quantity that need not be whole. Kubernetes writes 0.8 back as 800m."""
        return self._read(_amount, None, "should be a number, such as 5, 0.8, 800m or 1k")

    def duration(self, default: float | None = None) -> float:
        return self._read(parse_duration, default)

    def labels(self) -> dict[str, str]:
        return {key: value.text() for key, value in self.entries()}

    def leave(self, reason: str) -> None:
        if self.take() not in (None, "", [], {}):
            self._note("left out", reason)

    def change(self, reason: str) -> None:
        self._note("changed", reason)

    def omit(self, part: str, reason: str) -> None:
        """For something inside a command, which has no path of its own."""
        self._note("left out", f"{part}: {reason}")

    def fail(self, problem: str) -> NoReturn:
        parts = self.source.name, format_path(self.path), problem
        raise ConfigError(": ".join(filter(None, parts)))

    def leave_the_rest(self, reasons: Mapping[str, str]) -> None:
        """`reasons` are by key."""
        for unread in list(self._unread()):
            keys = (key for key in reversed(unread.path) if isinstance(key, str))
            unread.leave(next((reasons[key] for key in keys if key in reasons), NO_SUCH_SETTING))

    def _unread(self) -> Iterator["Field"]:
        if self.path in self.source.read:
            return
        if self.path not in self.source.partly_read:
            yield self
        elif isinstance(self.value, dict | list):
            listed = isinstance(self.value, list)
            for child in self.items() if listed else [child for _, child in self.entries()]:
                yield from child._unread()

    def _shaped(self, kind: type, name: str) -> Any:
        if self and not isinstance(self.value, kind):
            self.fail(f"should be {name}")
        return self.value or kind()

    def _read(self, parse: Callable[[Any], Value], default: Value | None, why: str = "") -> Value:
        if self.take() is None:
            return self.fail("is required") if default is None else default
        try:
            return parse(self.value)
        except ValueError as error:
            self.fail(why or str(error))

    def _note(self, kind: Literal["left out", "changed"], reason: str) -> None:
        note = Note(self.source.name, format_path(self.path), kind, reason)
        if note not in self.source.notes:
            self.source.notes.append(note)


def composed(name: str) -> str:
    """As keyboards type it, and so as clients send it. Some editors save an accent apart."""
    return unicodedata.normalize("NFC", name)


def _amount(value: Any) -> float:
    if (text := str(value)).endswith("m"):
        return _finite(_finite(text[:-1]) / 1000)
    return _finite(parse_quantity(text) if text[-1:].isalpha() else text)


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(str(value))):
        raise ValueError
    return int(number) if number.is_integer() else number


# MERGED manifests:
# MERGED Finds the resources in some files: bare, in a List, in a ConfigMap or in Helm values.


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
        self._embedded = ParseBudget()  # one for all, since a file can embed any number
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


# MERGED draft:
# MERGED The `args` that are being written.


Json = dict[str, Any]


@dataclass
class Draft:
    models: dict[str, Json] = field(default_factory=dict)
    aliases: dict[str, dict[str, int]] = field(default_factory=dict)  # each target's weight
    served_as: dict[str, dict[str, int]] = field(default_factory=dict)  # unless an alias takes it
    objectives: dict[str, int] = field(default_factory=dict)  # priorities
    weights: dict[str, float] = field(default_factory=dict)  # of tenants
    flow_control: Json = field(default_factory=dict)
    endpoints: list[str] = field(default_factory=list)

    def resolve(self, name: str, where: Field) -> dict[str, int]:
        """What answers to the name that an engine serves. Empty if nothing is known to."""
        if name in self.models or name in self.adapters():
            return {name: 1}
        if name not in self.served_as and self.endpoints:
            self.models[name] = {"name": name, "endpoints": list(self.endpoints)}
            where.change(
                f"{name} is a model on the same endpoints, with queues and counts of its own"
            )
            return {name: 1}
        return self.served_as.get(name, {})

    def add_alias(self, name: str, targets: list[tuple[dict[str, int], int]], where: Field) -> None:
        """Each target is what `resolve` gave, with its weight."""
        weights: dict[str, int] = {}
        for models, weight in targets:
            for model in models:
                weights[model] = weights.get(model, 0) + -(-weight // len(models))
        if name in self.aliases:
            where.leave(f"an earlier rule already routes {name}")
        elif name in self.adapters() and list(weights) != [name]:
            where.leave(f"{name} is an adapter, and an alias cannot have its name")
        else:
            self.aliases[name] = weights

    def args(self) -> Json:
        aliases = {k: v for k, v in self.served_as.items() if k not in self.models} | self.aliases
        aliases = {name: targets for name, targets in aliases.items() if list(targets) != [name]}
        # Models and aliases share one set of names, and clients send the alias.
        renamed = {name: f"{name}-direct" for name in self.models if name in aliases}
        gpus = any(
            role.get("resources", {}).get("gpus")
            for model in self.models.values()
            for role in model.get("roles", ())
        )
        args = {
            "device": "gpu" if gpus else None,
            "models": [
                {"name": name, "model": name} | model | {"name": renamed[name]}
                if name in renamed
                else model
                for name, model in self.models.items()
            ],
            "aliases": [_alias(name, targets, renamed) for name, targets in aliases.items()],
            "flowControl": self.flow_control,
            "objectives": [{"name": name, "priority": p} for name, p in self.objectives.items()],
            "tenants": [{"name": name, "weight": weight} for name, weight in self.weights.items()],
        }
        return {key: value for key, value in args.items() if value}

    def adapters(self) -> set[str]:
        return {a["name"] for model in self.models.values() for a in model.get("adapters", ())}


def _alias(name: str, targets: dict[str, int], renamed: dict[str, str]) -> Json:
    listed: list[Json] = [{"model": renamed.get(model, model)} for model in targets]
    if len(set(targets.values())) > 1:
        listed = [each | {"weight": w} for each, w in zip(listed, targets.values(), strict=True)]
    return {"name": name, "targets": listed}


def policy(name: str, **parameters: Any) -> Json:
    return {"pluginRef": name, "parameters": parameters} if parameters else {"pluginRef": name}


def without_empty(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value not in (None, [], {})}
