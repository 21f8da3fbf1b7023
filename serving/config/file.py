"""Reads a Serve config file and finds the Sluice application in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from policies.settings import describe, entries, format_path, suggest
from router.bounds import config_problem
from serving.config.documents import ConfigError as ConfigError
from serving.config.documents import largest_config, read_documents
from serving.config.root import Config
from serving.config.values import unfit_values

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
