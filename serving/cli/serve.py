"""`sluice serve`: runs a config until it is told to stop, and then lets requests finish.

Ray runs in `serving.launcher`, a child in a session of its own. So a signal to this command's whole
process group cannot reach Ray or an engine before the requests are drained.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from router.telemetry.tracing import variables_to_pass_on
from serving import haproxy
from serving.cli.check import machine_warnings, start_warnings
from serving.cli.client import AppName, exit_on_error, warn
from serving.config.file import (
    IMPORT_PATHS,
    LOOPBACK,
    NO_PROXY,
    AppFile,
    ConfigError,
    read_app,
    routed_apps,
)
from serving.doctor.machine import why_port_is_closed

_NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, on Linux too


def serve(
    file: Annotated[Path, typer.Argument(help="The config file to run.")] = Path("app.yaml"),
    address: Annotated[
        str | None,
        typer.Option(help="Join this Ray cluster, or `auto`, and leave its other apps alone."),
    ] = None,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="With --address, replace an app that has the same name."),
    ] = False,
    name: AppName = None,
) -> None:
    """Run a config on a Ray cluster of its own. Ctrl-C or SIGTERM drains it and stops."""
    address = None if address == "local" else address  # Ray's word for a new cluster
    with exit_on_error():
        if not os.path.lexists(file):
            raise ConfigError(f"there is no {file}; `sluice init` writes a first config")
        app = read_app(file, name)
        if not address:
            _check_this_machine(app)
    # Not in TMPDIR, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="sluice.", dir="/tmp") as folder:
        launch = {
            "document": completed_document(app, None if address else folder),
            "app": app.name,
            "url": app.url,
            "address": address,
            "replace": replace,
        }
        env = os.environ | _NO_REPORTS | ({} if address else _ON_LOOPBACK)
        raise typer.Exit(_run_launcher(launch, env))


def _check_this_machine(app: AppFile) -> None:
    start_warnings(app)  # for its errors; the app logs the warnings itself
    if why := why_port_is_closed(app.host or LOOPBACK, app.port):
        raise ConfigError(f"{why}. Stop what is using it, or change http_options")
    warn(machine_warnings(app.config))


def completed_document(app: AppFile, own_folder: str | None) -> dict[str, Any]:
    """Return the file with what it leaves out: loopback, and who listens on the port.

    That is the gateways, if nothing else could want the port, and otherwise HAProxy. `own_folder`
    is for HAProxy's files, if the cluster is a new one on this machine.
    """
    http = app.document.get("http_options") or {}
    document = app.document | {
        "http_options": http | {"host": app.host or LOOPBACK},
        "applications": [_traced(each) for each in app.document["applications"]],
    }
    written = haproxy.written_variables(document)
    is_shared = len(routed_apps(document)) > 1 or "grpc_options" in document or not own_folder
    # Only on the head is HAProxy's folder made private.
    document.setdefault(
        "proxy_location", "HeadOnly" if is_shared or haproxy.is_on(written) else NO_PROXY
    )
    if document["proxy_location"] == NO_PROXY:
        return document
    variables = haproxy.completed(written, own_folder or haproxy.FOLDER)
    if own_folder and haproxy.is_on(variables):
        for name, port in haproxy.PORTS.items():
            if name not in os.environ and (port == app.port or why_port_is_closed("", port)):
                variables.setdefault(name, str(_free_port()))
    return document | {"controller_options": {"runtime_env": {"env_vars": variables}}}


def _traced(application: dict[str, Any]) -> dict[str, Any]:
    """Give a Sluice app this shell's `OTEL_*` variables, which a running cluster would lack."""
    variables = variables_to_pass_on()
    if not variables or application.get("import_path") not in IMPORT_PATHS:
        return application
    runtime_env = application.get("runtime_env") or {}
    variables |= runtime_env.get("env_vars") or {}
    return application | {"runtime_env": runtime_env | {"env_vars": variables}}


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _run_launcher(launch: dict[str, Any], env: dict[str, str]) -> int:
    """Run the launcher to its end, and return its exit status.

    It stops when its input is closed, and so also drains if this process is killed.
    """
    # With -P, a user's module in this folder cannot take the place of one of Python's or Ray's.
    argv = [sys.executable, "-P", "-m", "serving.launcher"]
    launcher = psutil.Popen(argv, stdin=subprocess.PIPE, env=env, start_new_session=True)
    stops: list[int] = []

    def stop(number: int, _: object) -> None:
        # Only Ctrl-C insists: supervisors may send one SIGTERM to a process and one to its group.
        if stops and number == signal.SIGINT:
            _kill_tree(launcher)
        stops.append(number)
        launcher.stdin.close()

    launcher.stdin.write(pickle.dumps(launch))
    launcher.stdin.flush()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, stop)
    status = launcher.wait() or 0
    return 128 - status if status < 0 else status


def _kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
