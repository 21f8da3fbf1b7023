"""Reads a Serve config file and finds the Sluice application in it."""

import functools
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from policies.settings import KeyPath, Problem, describe, entries, format_path, suggest
from router.config.bounds import Shape, config_problem, config_shape
from router.config.keys import PLAIN_KEY
from router.config.secrets import HIDDEN
from serving.config.root import Config

# MERGED documents:
# MERGED Reads YAML strictly, and within limits.


_ENDLESS = 0, sys.maxsize, 0  # what an anchor comes to if it holds itself


class ConfigError(Exception):
    def __init__(self, *problems: str) -> None:
        # A key pasted in the wrong place would be quoted as an unknown name.
        self.problems = tuple(PLAIN_KEY.sub(HIDDEN, problem) for problem in problems)
        super().__init__("\n".join(self.problems))


def largest_config() -> Shape:
    try:
        return config_shape()
    except ValueError as error:
        raise ConfigError(str(error)) from None


class ParseAllowance:
    """Counts what documents come to with their aliases written out, as they are read."""

    def __init__(self) -> None:
        self.most = largest_config()
        self.size = self.values = 0

    def take(self, size: int, depth: int, values: int, mark: Any) -> None:
        self.size, self.values = self.size + size, self.values + values
        if excess := self.most.passed_by_counts(self.size, depth, self.values):
            problem = f"with its aliases written out, it {config_problem(excess)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def read_documents(path: Path) -> list[Any]:
    limit, data = largest_config().size, bytearray()
    try:
        with path.open("rb") as file:
            while len(data) <= limit and (more := file.read(2**20)):
                data += more
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise ConfigError(f"{path} {config_problem('size')}")
    return parse_documents(bytes(data), str(path))


def parse_documents(data: bytes, origin: str, allowance: ParseAllowance | None = None) -> list[Any]:
    """Those that are not empty."""
    loader: Any = functools.partial(_Loader, allowance=allowance or ParseAllowance())
    try:
        return [document for document in yaml.load_all(data, loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise ConfigError(*(f"{origin}: {p}" for p in _syntax_problems(error, data))) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {error}") from None
    except (LookupError, AttributeError):  # as PyYAML fails on `!!bool maybe`
        raise ConfigError(f"{origin} has a value that does not fit its !! tag") from None


class _Loader(yaml.SafeLoader):
    def __init__(self, data: bytes, allowance: ParseAllowance) -> None:
        super().__init__(data)
        self._allowance = allowance
        self._depth = self._deepest = 0
        self._anchored: dict[yaml.Node, tuple[int, int, int]] = {}  # size, depth and values

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stops at the value that passes a limit, before any alias or merge is written out."""
        event, allowance = self.peek_event(), self._allowance  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._count(*self._anchored.get(node, _ENDLESS), event.start_mark)
            return node
        size, values, deepest = allowance.size, allowance.values, self._deepest
        self._deepest, inward = self._depth, isinstance(event, yaml.CollectionStartEvent)
        self._count(0 if inward else len(event.value), inward, 1, event.start_mark)
        self._depth += inward
        node = super().compose_node(parent, index)
        self._depth -= inward
        if event.anchor:
            depth = self._deepest - self._depth
            self._anchored[node] = allowance.size - size, depth, allowance.values - values
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, size: int, depth: int, values: int, mark: Any) -> None:
        self._deepest = max(self._deepest, self._depth + depth)
        self._allowance.take(size, self._deepest, values, mark)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would keep the last of two equal keys and say nothing. Merges come later."""
        node, seen = super().compose_mapping_node(anchor), set()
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
        """YAML reads `3.10` as 3.1, `0755` as 493 and `off` as false."""
        for item in parent.value:
            node = item[1] if isinstance(item, tuple) else item
            if node.tag.endswith((":int", ":float", ":bool")):
                read = str(self.construct_object(node)).lower()
                if read != node.value.lower():
                    problem = f"YAML reads {node.value} as {read}; put it in quotes"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _syntax_problems(error: yaml.MarkedYAMLError, data: bytes) -> Iterator[str]:
    line = error.problem_mark.line + 1 if error.problem_mark else "?"
    yield f"line {line}: {error.problem} {error.context or ''}".strip()
    # It comes with text pasted from a web page, cannot be seen, and trips YAML on another line.
    for number, text in enumerate(data.splitlines(), start=1):
        if "\N{NO-BREAK SPACE}".encode() in text:
            yield f"line {number}: has a no-break space, which YAML does not take for a space"


# MERGED values:
# MERGED What YAML can say and JSON cannot. The args travel, and are kept, as JSON.


_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")


def unfit_values(value: object, path: KeyPath = ()) -> Iterator[Problem]:
    match value:
        case str() if _HALF_A_CHARACTER.search(value):
            yield path, "has half of a \\u escape pair; write the character itself"
        case int() if value.bit_length() > 64:
            yield path, "is too large a number"
        case float() if not math.isfinite(value):
            yield path, "should be a finite number; for no limit, write none"
        case bytes() | set():
            yield path, "is !!binary or a !!set, which a config cannot hold"
        case list() | tuple():
            for index, item in enumerate(value):
                yield from unfit_values(item, (*path, index))
        case dict():
            for key, item in value.items():
                unfit_key = [*unfit_values(key, (*path, ascii(key)))]
                yield from unfit_key or unfit_values(item, (*path, str(key)))


IMPORT_PATHS = ("serving.app:build", "serving.app.build")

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


@dataclass(frozen=True)
class AppFile:
    name: str
    host: str
    url: str
    args: dict[str, Any]
    config: Config
    document: dict[str, Any]  # the whole file


def parse_args(args: object) -> Config:
    if excess := largest_config().passed_by(args):  # `serve run` has read them with no limit
        raise ConfigError(f"args: {config_problem(excess)}")
    if unfit := [f"{format_path(path) or 'args'}: {why}" for path, why in unfit_values(args)]:
        raise ConfigError(*unfit)
    try:
        return Config.model_validate(args)
    except ValidationError as error:
        raise ConfigError(*describe(error)) from None


def read_app(path: Path, name: str | None = None) -> AppFile:
    return app_in(read_documents(path), path, name)


def app_in(documents: list[Any], path: Path, name: str | None) -> AppFile:
    """For a file that has been read already, since a pipe can be read only once."""
    document = _serve_config(documents, path)
    app = _find_app(document, name)
    http = document.get("http_options") or {}
    problems = [
        *_unknown_keys(document, TOP_KEYS, ""),
        *_unknown_keys(http, HTTP_KEYS, "http_options."),
        *_unknown_keys(app, APP_KEYS, "applications[]."),
        *_unsuitable(http, app),
    ]
    try:
        config = parse_args(args := app.get("args") or {})
    except ConfigError as error:
        problems += error.problems
    if problems:
        raise ConfigError(*problems)
    name = str(app.get("name", "default"))
    return AppFile(name, _host(http), _url(http, app), args, config, document)


def is_serve_config(document: object) -> bool:
    return isinstance(document, dict) and isinstance(document.get("applications"), list)


def _serve_config(documents: list[Any], path: Path) -> dict[str, Any]:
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
    for key in section:
        if key not in known:
            yield f"{path}{key}: unknown key; {suggest(key, known)}"


def _unsuitable(http: object, app: dict[str, Any]) -> Iterator[str]:
    if isinstance(http, dict) and not str(http.get("port", 8000)).isdecimal():
        yield "http_options.port: should be a number"
    if not str(app.get("route_prefix") or "/").startswith("/"):
        yield "applications[].route_prefix: should start with /"
    for index, override in entries(app, "deployments"):
        if override.get("num_replicas", 1) != 1 or override.get("autoscaling_config"):
            yield f"applications[].deployments[{index}]: Sluice has one Router and one Fleet"


def _host(http: dict[str, Any]) -> str:
    return str(http.get("host") or "0.0.0.0")  # Serve's default for a config file


def _url(http: dict[str, Any], app: dict[str, Any]) -> str:
    scheme = "https" if http.get("ssl_certfile") else "http"
    host = _host(http)
    host = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    prefix = str(app.get("route_prefix") or "/").rstrip("/")
    return f"{scheme}://{host}:{http.get('port', 8000)}{prefix}"
