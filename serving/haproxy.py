"""The variables of Serve's controller that put HAProxy in front of Sluice, and its private folder.

`configs/app.yaml` repeats the variables for Ray's own commands, with the reason for each.
"""

import os
import stat
import sys
from collections.abc import Mapping
from pathlib import Path

FOLDER = "/tmp/sluice-${USER}"  # Ray fills in the variable, on the node
# HAProxy takes a socket path of up to 97 bytes, and Serve adds a folder named for the node.
LONGEST_FOLDER = 97 - len(f"/{'0' * 56}/admin")
# Besides the API's. Each is opened once on a machine, so a second cluster needs others.
PORTS = {
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": 8500,
    "RAY_SERVE_HAPROXY_STATS_PORT": 8404,
    "RAY_SERVE_HAPROXY_METRICS_PORT": 9101,
}

_SWITCH = "RAY_SERVE_ENABLE_HA_PROXY"
_SOCKET = "RAY_SERVE_HAPROXY_SOCKET_PATH"
_ON_ANY_PROXY = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20", "RAY_worker_niceness": "0"}


def variables(folder: str = FOLDER) -> dict[str, str]:
    """Return the variables for a HAProxy whose files are in `folder`."""
    return _ON_ANY_PROXY | {
        _SWITCH: "1",
        "RAY_SERVE_HAPROXY_RETRY_ON": (
            "conn-failure\n  no option splice-request\n  no option splice-response"
        ),
        "RAY_SERVE_HAPROXY_MAXCONN": "0",
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "86400",
        # A replaced HAProxy sends on one more request for each idle connection, for up to 90 s.
        "RAY_SERVE_PORT_QUARANTINE_S": "300",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "3",
        "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",
        "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "serving.haproxy.make_private_folder",
        _SOCKET: f"{folder}/admin",
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": f"{folder}/stats",
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": f"{folder}/log",
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": f"{folder}/haproxy.cfg",
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": f"{folder}/server-state",
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": folder,
    }


def completed(written: Mapping[str, str], folder: str = FOLDER) -> dict[str, str]:
    """Return a file's variables with those that it lacks, and with `folder` in place of `FOLDER`.

    HAProxy is on wherever it can run, unless the file turns it off.
    """
    written = {name: value.replace(FOLDER, folder) for name, value in written.items()}
    if sys.platform != "linux" or not is_on({_SWITCH: "1"} | written):
        return _ON_ANY_PROXY | written | {_SWITCH: "0"}
    return variables(folder) | written


def written_variables(document: object) -> dict[str, str]:
    """Return the variables that a Serve config gives to Serve's controller."""
    for key in ("controller_options", "runtime_env", "env_vars"):
        document = document.get(key) if isinstance(document, dict) else None
    written = document if isinstance(document, dict) else {}
    return {str(name): str(value) for name, value in written.items()}


def is_on(variables: Mapping[str, str]) -> bool:
    return variables.get(_SWITCH) == "1"


def obstacle() -> str | None:
    """Return why HAProxy could not start in `FOLDER` on this machine, or None if it could."""
    if sys.platform != "linux":
        return "it is for Linux only"
    folder = Path(FOLDER.replace("${USER}", os.environ.get("USER", "")))
    if len(bytes(folder)) > LONGEST_FOLDER:
        return f"{folder} is too long a path for its sockets"
    return _why_not_ours(folder) if os.path.lexists(folder) else None


def make_private_folder() -> None:
    """Make the folder of HAProxy's files, for this user alone. Serve's controller calls this first.

    Serve lets everyone write to HAProxy's admin socket, so only the folder keeps other users out.
    """
    folder = Path(os.environ[_SOCKET]).parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if why := _why_not_ours(folder):
        raise PermissionError(f"HAProxy needs a private folder, but {why}")
    folder.chmod(0o700)


def _why_not_ours(folder: Path) -> str | None:
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode):
        return f"{folder} is a link or a file"
    if found.st_uid != os.geteuid():
        return f"{folder} belongs to another user"
    if found.st_mode & stat.S_ISVTX:  # such as /tmp itself, which must not be closed
        return f"{folder} is shared between users"
    return None
