"""Reads the files to be imported, and keeps track of which fields the import has used.

`Manifests` finds the resources in the files. Translators read each one through `Field`, which
remembers what was read. At the end every other field is reported, so none is dropped in silence.
"""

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

PICKER_CONFIG = "EndpointPickerConfig"
_KINDS = (
    *(PICKER_CONFIG, "InferencePool", "InferenceObjective", "InferenceModelRewrite"),
    *("InferenceModel", "ModelServing", "AutoscalingPolicy", "AutoscalingPolicyBinding"),
    *("ModelRoute", "ModelServer", "ConfigMap"),
)

_NOT_KUBERNETES = "engines are processes on Ray's nodes, not pods"
_NO_SUCH_SETTING = "Sluice has no such setting"
# By key, the reason to give for a field that no translator has read.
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


@dataclass(frozen=True)
class Note:
    """A message to the user about a field that the import changed or left out."""

    source: str  # the document's name
    path: str
    kind: Literal["left out", "changed"]
    reason: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.source, self.path, self.kind, self.reason)))


@dataclass
class Source:
    """One document's name, the notes on it, and which of its paths have been read."""

    name: str
    notes: list[Note] = field(default_factory=list)
    read: set[KeyPath] = field(default_factory=set)
    partly_read: set[KeyPath] = field(default_factory=set)  # something below these has been read


@dataclass(frozen=True)
class Field:
    """A value in a document, with its path.

    `field["key"]` steps down. A field that is absent is false and has the value None, as do all
    below it. The methods that return a plain value, such as `text` and `integer`, mark the field as
    read. They raise `ConfigError` if it is malformed, or if it is absent and they have no default.
    """

    source: Source
    value: Any
    path: KeyPath = ()

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Field":
        return Field(self.source, self._container(dict, "a mapping").get(key), (*self.path, key))

    def entries(self) -> list[tuple[str, "Field"]]:
        """Return each key of a mapping with its field."""
        return [(normalized(str(key)), self[key]) for key in self._container(dict, "a mapping")]

    def items(self) -> list["Field"]:
        """Return the fields of a list."""
        listed = enumerate(self._container(list, "a list"))
        return [Field(self.source, item, (*self.path, index)) for index, item in listed]

    def take(self) -> Any:
        """Mark this field and all below it as read, and return its value unchecked."""
        self.source.read.add(self.path)
        self.source.partly_read.update(self.path[:length] for length in range(len(self.path)))
        return self.value

    def text(self, default: str | None = None) -> str:
        """Return the value as text, normalized for use as a name."""
        return normalized(self.verbatim(default))

    def verbatim(self, default: str | None = None) -> str:
        """Return the value as text, unchanged. Use it for a command's words, which may be paths."""
        if isinstance(self.value, dict | list):
            self.fail("should be text")
        return self._parse(lambda v: str(v).lower() if isinstance(v, bool) else str(v), default)

    def one_of(self, *choices: str) -> str:
        """Return the value, which must be among `choices`. The first of them is the default."""
        chosen = self.text(choices[0])
        if chosen not in choices:
            self.fail(f"{chosen!r} is not known; {suggest(chosen, choices)}")
        return chosen

    def integer(self, default: int | None = None) -> int:
        return self._parse(lambda value: int(str(value)), default, "should be a whole number")

    def number(self, default: float | None = None) -> float:
        return self._parse(_finite, default, "should be a number")

    def flag(self) -> bool:
        return self.one_of("false", "true") == "true"

    def quantity(self, default: float | None = None) -> float:
        """Return a whole Kubernetes quantity, such as 500, 1k or 10Gi."""
        return self._parse(parse_quantity, default)

    def amount(self) -> float:
        """Return a quantity that need not be whole. Kubernetes writes 0.8 back as 800m."""
        return self._parse(_amount, None, "should be a number, such as 5, 0.8, 800m or 1k")

    def duration(self, default: float | None = None) -> float:
        return self._parse(parse_duration, default)

    def labels(self) -> dict[str, str]:
        return {key: value.text() for key, value in self.entries()}

    def leave_out(self, reason: str) -> None:
        """Mark this field as read and, unless it is empty, note that it was left out."""
        if self.take() not in (None, "", [], {}):
            self._note("left out", reason)

    def note_change(self, reason: str) -> None:
        """Note that this field means something a little different in Sluice."""
        self._note("changed", reason)

    def leave_out_part(self, part: str, reason: str) -> None:
        """Note that a part with no path of its own, such as a command's flag, was left out."""
        self._note("left out", f"{part}: {reason}")

    def fail(self, problem: str) -> NoReturn:
        """Stop the import with an error that names this field."""
        parts = self.source.name, format_path(self.path), problem
        raise ConfigError(": ".join(filter(None, parts)))

    def leave_out_unread(self, reasons: Mapping[str, str]) -> None:
        """Leave out each unread field below this one, for the reason of its nearest listed key."""
        for unread in list(self._unread()):
            keys = (key for key in reversed(unread.path) if isinstance(key, str))
            reason = next((reasons[key] for key in keys if key in reasons), _NO_SUCH_SETTING)
            unread.leave_out(reason)

    def _unread(self) -> Iterator["Field"]:
        """Yield the outermost fields, from this one down, of which nothing has been read."""
        if self.path in self.source.read:
            return
        if self.path not in self.source.partly_read:
            yield self
        elif isinstance(self.value, list):
            for child in self.items():
                yield from child._unread()
        elif isinstance(self.value, dict):
            for _, child in self.entries():
                yield from child._unread()

    def _container(self, kind: type, name: str) -> Any:
        """Return the value, which must be of this type, or an empty one if it is absent."""
        if self and not isinstance(self.value, kind):
            self.fail(f"should be {name}")
        return self.value or kind()

    def _parse(self, parse: Callable[[Any], Value], default: Value | None, why: str = "") -> Value:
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


class Manifests:
    """The resources in some files, by kind: `manifests["ModelServing"]`.

    A resource may be a document of its own, or be inside a List, a ConfigMap or EPP's Helm values.
    """

    def __init__(
        self, paths: Iterable[Path], read: Callable[[Path], list[Any]] = read_documents
    ) -> None:
        self._documents: list[Field] = []
        self._by_kind: defaultdict[str, list[Field]] = defaultdict(list)
        self._embedded_budget = ParseBudget()  # shared, since a file can embed any number of files
        for path in paths:
            documents = read(path)
            if not documents:
                raise ConfigError(f"{path} is empty")
            for document in documents:
                self._add(str(path), document)

    def __getitem__(self, kind: str) -> list[Field]:
        return self._by_kind[kind]

    def named(self, kind: str, name: str) -> Field | None:
        return next((each for each in self[kind] if name_of(each) == name), None)

    def notes(self) -> Iterator[Note]:
        """Yield all the notes. Call it last: whatever has not been read counts as left out."""
        for document in self._documents:
            if document.source.partly_read:
                document["apiVersion"].take()
                document["kind"].take()
                document.leave_out_unread(_REASONS)
            elif not document.source.read:
                document.leave_out("Sluice has no use for this document")
            yield from sorted(document.source.notes, key=lambda note: note.kind)

    def _add(self, origin: str, value: object, default_kind: str = "") -> None:
        """Add one document, and any that it holds."""
        if not isinstance(value, dict):
            raise ConfigError(f"{origin}: a document should be a mapping, with a kind")
        kind = str(value.get("kind") or default_kind)
        metadata = value.get("metadata")
        name = (metadata.get("name") or "") if isinstance(metadata, dict) else ""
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
        """Add the EndpointPickerConfig that EPP's Helm chart would use with these values."""
        epp = values["router"]["epp"] or values["inferenceExtension"]
        if not epp:
            values.fail("has no kind, and is not the Helm values of EPP")
        inline = epp["pluginsConfig"]
        in_use = epp["pluginsConfigFile"]
        files = epp["pluginsCustomConfig"]
        if inline:
            self._add(f"{origin}: pluginsConfig", inline.take(), PICKER_CONFIG)
        elif in_use and files and not files[in_use.text()]:
            in_use.fail("names no file under pluginsCustomConfig")
        for file_name, text in files.entries():
            if inline or in_use.text(file_name) != file_name:
                text.leave_out("it is not the config in use")
            else:
                self._add_embedded(f"{origin}: {file_name}", text)

    def _add_embedded(self, origin: str, text: Field) -> None:
        """Add the documents in a field whose value is the text of a YAML file."""
        for document in parse_documents(text.text().encode(), origin, self._embedded_budget):
            self._add(origin, document, PICKER_CONFIG)


def _check_spelling(kind: str, document: Field) -> None:
    """Reject a known kind that is misspelt, which would otherwise be left out as unknown."""
    plain = unicodedata.normalize("NFKC", kind).strip(" .").lower()
    for known in _KINDS:
        if plain == known.lower() and kind != known:
            document["kind"].fail(f"should be written {known}")


def name_of(resource: Field) -> str:
    return resource["metadata"]["name"].text()


def normalized(name: str) -> str:
    """Return a name in Unicode's composed form, as keyboards type it and so as clients send it.

    Some editors save a letter and its accent as two characters.
    """
    return unicodedata.normalize("NFC", name)


def _amount(value: Any) -> float:
    text = str(value)
    if text.endswith("m"):
        return _finite(_finite(text[:-1]) / 1000)
    return _finite(parse_quantity(text) if text[-1:].isalpha() else text)


def _finite(value: Any) -> float:
    """Parse a finite number. A whole one is returned as an int, so it is written without `.0`."""
    number = float(str(value))
    if not math.isfinite(number):
        raise ValueError
    return int(number) if number.is_integer() else number
