"""Reads a Ray Serve config file into a checked `Config`, or lists every problem in it.

There are three steps, each of which can be used alone: `read_documents` parses the YAML strictly,
`app_in` finds Sluice's application among Serve's own keys, and `parse_args` checks its `args`.
"""

import functools
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError
from yaml.composer import Composer

from policies.settings import (
    MAX_PROBLEMS,
    KeyPath,
    Problem,
    Written,
    describe,
    entries,
    format_path,
    suggest,
)
from router.config.bounds import JsonBounds, config_bounds, config_problem
from router.config.keys import PLAIN_KEY
from router.config.secrets import HIDDEN
from serving.config.root import Config

IMPORT_PATHS = ("serving.app:build", "serving.app.build")
LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8000
NO_PROXY = "Disabled"  # the `proxy_location` with which one app's gateways take the port

# Serve ignores a misspelt key, so that `http_option:` would open the app to every interface.
TOP_KEYS = (
    *("applications", "http_options", "grpc_options", "proxy_location", "logging_config"),
    *("controller_options", "tracing_config", "target_capacity", "config_id"),
)
APP_KEYS = (
    *("name", "route_prefix", "import_path", "args", "runtime_env", "deployments"),
    *("logging_config", "autoscaling_policy", "external_scaler_enabled", "host", "port"),
)
HTTP_KEYS = (
    *("host", "port", "root_path", "request_timeout_s", "keep_alive_timeout_s"),
    *("ssl_keyfile", "ssl_certfile", "ssl_keyfile_password", "ssl_ca_certs"),
)

# YAML takes a password that starts with * or ! for an alias or a tag, and its error would show it.
_MISREAD_SECRET = re.compile(r"(undefined alias|constructor for the tag) .*", re.DOTALL)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class ConfigError(Exception):
    """Input that Sluice cannot use, with one line for the user about each problem."""

    def __init__(self, *problems: str) -> None:
        # An API key pasted in the wrong place would otherwise be quoted as an unknown name.
        self.problems = tuple(PLAIN_KEY.sub(HIDDEN, problem) for problem in problems)
        super().__init__("\n".join(self.problems))


@dataclass(frozen=True)
class AppFile:
    """The Sluice application in a Serve config file."""

    name: str
    host: str | None  # the address to listen on, if the file gives one
    port: int
    url: str  # where a client on this machine reaches the app
    args: dict[str, Any]  # as written
    config: Config
    document: dict[str, Any]  # the whole file


def read_app(path: Path, name: str | None = None) -> AppFile:
    """Read the Sluice application from a Serve config file. `name` chooses one of several."""
    return app_in(read_documents(path), path, name)


def app_in(documents: list[Any], path: Path, name: str | None) -> AppFile:
    """Do as `read_app` does for a file that is already parsed, as a pipe can be read only once."""
    document = _serve_config(documents, path)
    app = _find_app(document, name)
    http = document.get("http_options") or {}
    args = app.get("args") or {}
    problems = [
        *_unknown_keys(document, TOP_KEYS, ""),
        *_unknown_keys(http, HTTP_KEYS, "http_options."),
        *_unknown_keys(app, APP_KEYS, "applications[]."),
        *_serve_setting_problems(http, app),
    ]
    if document.get("proxy_location") == NO_PROXY and len(routed_apps(document)) > 1:
        problems.append("proxy_location: should be HeadOnly, for several apps to share the port")
    try:
        config = parse_args(args)
    except ConfigError as error:
        problems += error.problems
    if problems:
        raise ConfigError(*problems)
    name = str(app.get("name", "default"))
    port = int(http.get("port", DEFAULT_PORT))
    return AppFile(name, _host(http), port, _url(http, app), args, config, document)


def parse_args(args: object) -> Config:
    """Check the application's `args`, and return them as a `Config`."""
    if excess := _config_limits().exceeded_by(args):  # `serve run` has read them with no limit
        raise ConfigError(f"args: {config_problem(excess)}")
    problems = [f"{format_path(path) or 'args'}: {why}" for path, why in _unusable_values(args)]
    if problems:
        raise ConfigError(*problems)
    try:
        return Config.model_validate(args)
    except ValidationError as error:
        raise ConfigError(*describe(error)) from None


def _unusable_values(value: object, path: KeyPath = ()) -> Iterator[Problem]:
    """Report each secret that was copied while hidden, and each value that JSON cannot hold.

    `args` are sent and stored as JSON.
    """
    match value:
        case str() if _SURROGATE.search(value):
            yield path, "has half of a \\u escape pair; write the character itself"
        case str() if HIDDEN in value:
            yield path, f"has {HIDDEN} in place of a secret; write it, or use {{fromEnv: NAME}}"
        case int() if value.bit_length() > 64:
            yield path, "is too large a number"
        case float() if not math.isfinite(value):
            yield path, "should be a finite number; for no limit, write none"
        case bytes() | set():
            yield path, "is !!binary or a !!set, which a config cannot hold"
        case list() | tuple():
            for index, item in enumerate(value):
                yield from _unusable_values(item, (*path, index))
        case dict():
            for key, item in value.items():
                key_problems = list(_unusable_values(key, (*path, ascii(key))))
                yield from key_problems or _unusable_values(item, (*path, str(key)))


def is_serve_config(document: object) -> bool:
    return isinstance(document, dict) and isinstance(document.get("applications"), list)


def _serve_config(documents: list[Any], path: Path) -> dict[str, Any]:
    """Return a file's only document, which must be a Serve config."""
    if not any(map(is_serve_config, documents)):
        raise ConfigError("applications: is required; this should be a Ray Serve config file")
    if len(documents) > 1:
        raise ConfigError(f"{path} has {len(documents)} documents, and `serve run` reads only one")
    return dict(documents[0])


def _find_app(document: dict[str, Any], name: str | None) -> dict[str, Any]:
    apps = [
        app
        for app in document["applications"]
        if isinstance(app, dict) and app.get("import_path") in IMPORT_PATHS
        if name in (None, app.get("name", "default"))
    ]
    if len(apps) > 1:
        raise ConfigError("applications: there are several of Sluice; choose one with --app")
    if not apps:
        which = f"none named {name!r}" if name else "none"
        raise ConfigError(f"applications: {which} has import_path: {IMPORT_PATHS[0]}")
    return apps[0]


def _unknown_keys(section: object, known: tuple[str, ...], path: str) -> Iterator[str]:
    if not isinstance(section, dict):
        yield f"{path[:-1]}: should be a mapping of keys to values"
        return
    for key in islice((key for key in section if key not in known), MAX_PROBLEMS):
        yield f"{path}{key}: unknown key; {suggest(key, known)}"


def _serve_setting_problems(http: object, app: dict[str, Any]) -> Iterator[str]:
    """Report values of Serve's own keys that Sluice cannot run with."""
    port = str(http.get("port", DEFAULT_PORT) if isinstance(http, dict) else DEFAULT_PORT)
    if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16):
        yield "http_options.port: should be a number from 1 to 65535"
    if not str(app.get("route_prefix") or "/").startswith("/"):
        yield "applications[].route_prefix: should start with /"
    for index, override in entries(app, "deployments"):
        if override.get("num_replicas", 1) != 1 or override.get("autoscaling_config"):
            yield f"applications[].deployments[{index}]: Sluice has one Router and one Fleet"


def routed_apps(document: dict[str, Any]) -> list[Written]:
    """Return the applications of a Serve config that take HTTP requests."""
    return [app for _, app in entries(document, "applications") if app.get("route_prefix", "/")]


def _host(http: dict[str, Any]) -> str | None:
    return str(http["host"]) if http.get("host") else None


def _url(http: dict[str, Any], app: dict[str, Any]) -> str:
    scheme = "https" if http.get("ssl_certfile") else "http"
    host = _host(http)
    if host is None or host in ("0.0.0.0", "::"):
        host = LOOPBACK
    elif ":" in host:
        host = f"[{host}]"
    prefix = str(app.get("route_prefix") or "/").rstrip("/")
    return f"{scheme}://{host}:{http.get('port', DEFAULT_PORT)}{prefix}"


def read_documents(path: Path) -> list[Any]:
    """Return the YAML documents in a file, reading no further than the limit on a config's size."""
    limit = _config_limits().size
    data = bytearray()
    try:
        with path.open("rb") as file:
            while len(data) <= limit and (more := file.read(2**20)):
                data += more
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise ConfigError(f"{path} {config_problem('size')}")
    return parse_documents(bytes(data), str(path))


def parse_documents(data: bytes, origin: str, budget: "ParseBudget | None" = None) -> list[Any]:
    """Return the YAML documents in `data`, less empty ones. `origin` names the data in errors."""
    loader: Any = functools.partial(_StrictLoader, budget=budget or ParseBudget())
    try:
        _count_literals(data)
        return [document for document in yaml.load_all(data, loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise ConfigError(*(f"{origin}: {p}" for p in _syntax_problems(error, data))) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {error}") from None
    except (LookupError, AttributeError):  # as PyYAML fails on `!!bool maybe`
        raise ConfigError(f"{origin} has a value that does not fit its !! tag") from None


def _count_literals(data: bytes) -> None:
    """Fail if the values that are written out are too many, which is far quicker than loading."""
    limits = _config_limits()
    values = depth = 0
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.ScalarEvent):
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            values += 1
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if values > limits.values or depth > limits.depth:
            ParseBudget().spend(0, depth, values, event.start_mark)


def _syntax_problems(error: yaml.MarkedYAMLError, data: bytes) -> Iterator[str]:
    line = error.problem_mark.line + 1 if error.problem_mark else "?"
    problem = _MISREAD_SECRET.sub(r"\1; if this is text, put it in quotes", error.problem or "")
    if "maximum nesting depth" in problem:  # libyaml reads ahead, and so may meet its own limit
        problem = f"it {config_problem('depth')}"
    yield f"line {line}: {problem} {error.context or ''}".strip()
    # Text pasted from a web page brings no-break spaces. They cannot be seen, and YAML then
    # blames another line.
    for number, text in enumerate(data.splitlines(), start=1):
        if "\N{NO-BREAK SPACE}".encode() in text:
            yield f"line {number}: has a no-break space, which YAML does not take for a space"


def _config_limits() -> JsonBounds:
    """Return the size, depth and number of values of the largest config that may be read."""
    try:
        return config_bounds()
    except ValueError as error:
        raise ConfigError(str(error)) from None


class _Extent(NamedTuple):
    """How large a YAML value is with its aliases written out."""

    size: int
    depth: int
    values: int


_ENDLESS = _Extent(0, sys.maxsize, 0)  # of an anchor that holds an alias to itself


class ParseBudget:
    """A running total of the YAML parsed so far, which may not pass the limits on a config.

    Aliases count as written out, since a few nested ones can stand for billions of values.
    """

    def __init__(self) -> None:
        self._limits = _config_limits()
        self.size = 0
        self.values = 0

    def spend(self, size: int, depth: int, values: int, mark: Any) -> None:
        """Add `size` and `values` to the total. Fail at `mark` if it or `depth` is too large."""
        self.size += size
        self.values += values
        if excess := self._limits.exceeded_by_counts(self.size, depth, self.values):
            problem = f"with its aliases written out, it {config_problem(excess)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _StrictLoader(Composer, yaml.CSafeLoader):
    """A YAML loader that stays within a budget, and rejects what PyYAML would silently misread.

    libyaml parses, as it is many times faster, and PyYAML's own composer lets each node be checked.
    """

    def __init__(self, data: bytes, budget: ParseBudget) -> None:
        yaml.CSafeLoader.__init__(self, data)
        Composer.__init__(self)
        self._budget = budget
        self._depth = 0  # how many collections are open
        self._deepest = 0  # the greatest depth reached within the current node
        self._anchors: dict[yaml.Node, _Extent] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Read one node and charge it to the budget, before any alias or merge is written out."""
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._charge(self._anchors.get(node, _ENDLESS), event.start_mark)
            return node

        size_before = self._budget.size
        values_before = self._budget.values
        deepest_before = self._deepest
        self._deepest = self._depth
        if isinstance(event, yaml.CollectionStartEvent):
            self._charge(_Extent(size=0, depth=1, values=1), event.start_mark)
            self._depth += 1
            node = super().compose_node(parent, index)
            self._depth -= 1
        else:
            self._charge(_Extent(size=len(event.value), depth=0, values=1), event.start_mark)
            node = super().compose_node(parent, index)
        if event.anchor:
            self._anchors[node] = _Extent(
                size=self._budget.size - size_before,
                depth=self._deepest - self._depth,
                values=self._budget.values - values_before,
            )
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _charge(self, extent: _Extent, mark: Any) -> None:
        self._deepest = max(self._deepest, self._depth + extent.depth)
        self._budget.spend(extent.size, self._deepest, extent.values, mark)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Read a mapping, and reject a key that is given twice, of which PyYAML keeps the last.

        Merges (`<<`) are applied later, so a key that overrides a merged one is no duplicate.
        """
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value in ("env", "command") and isinstance(value, yaml.CollectionNode):
                    self._check_stays_text(value)
        return node

    def _check_stays_text(self, parent: yaml.CollectionNode) -> None:
        """Reject an unquoted item that YAML would alter, as it does `3.10`, `0755` and `off`."""
        for item in parent.value:
            node = item[1] if isinstance(item, tuple) else item
            if node.tag.endswith((":int", ":float", ":bool")):
                read = str(self.construct_object(node)).lower()
                if read != node.value.lower():
                    # The value is not shown, since it may be a secret.
                    problem = "YAML would alter a value, as it does 3.10 and off; put it in quotes"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


# `args` are sent as JSON, which has no dates. So `expires: 2030-03-01` stays as it was written.
_StrictLoader.yaml_constructors = yaml.SafeLoader.yaml_constructors | {
    "tag:yaml.org,2002:timestamp": yaml.SafeLoader.construct_yaml_str
}
