"""The child process of `sluice serve`, which starts or joins Ray and runs the apps of one file.

It reads its orders from standard input, and drains the apps when that is closed.
"""

import contextlib
import os
import pickle
import select
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from pydantic import ValidationError

from policies.settings import describe
from router import ray_compat
from serving.config.file import IMPORT_PATHS, ConfigError, parse_args

POLL_INTERVAL = 0.5
STOP_LEEWAY = 60.0  # seconds past `shutdownTimeout`, after which Serve is taken to be stuck


@dataclass(frozen=True)
class Launch:
    """One run of a Serve config file."""

    document: dict[str, Any]
    app: str  # the name of the Sluice app to report on
    url: str
    address: str | None  # of a cluster to join
    replace: bool

    @property
    def apps(self) -> dict[str, dict[str, Any]]:
        return {str(app.get("name", "default")): app for app in self.document["applications"]}

    @property
    def stop_timeout(self) -> float:
        ours = [app for app in self.apps.values() if app.get("import_path") in IMPORT_PATHS]
        return STOP_LEEWAY + max(parse_args(app["args"]).shutdown_timeout for app in ours)

    def run(self) -> None:
        """Serve until told to stop. Raises ConfigError if the apps cannot start."""
        stop_timeout = self.stop_timeout
        try:
            ray_compat.check_serve_config(self.document)
        except ValidationError as error:
            raise ConfigError(*describe(error)) from None
        self._connect()
        started_serve = not ray_compat.serve_is_running()
        if conflicts := [] if started_serve else list(self._conflicts()):
            raise ConfigError(*conflicts)
        if _told_to_stop(0):
            return
        try:
            if started_serve:
                ray_compat.start_serve(self.document)
            ray_compat.deploy_beside_others(self.document)
            self._watch(started_serve)
        finally:
            self._stop(started_serve, stop_timeout)

    def _connect(self) -> None:
        if not self.address:
            with ray_compat.no_cloud_lookups():
                ray.init(address="local")
            return
        try:
            ray.init(address=self.address)
        except ConnectionError as error:
            raise ConfigError(f"cannot join Ray at {self.address}: {error}") from None

    def _conflicts(self) -> Iterator[str]:
        """Yield each way in which this file would take the place of an app on the cluster."""
        prefixes = {app.get("route_prefix", "/") for app in self.apps.values()} - {None}
        has_proxies = ray_compat.has_proxies()
        for name, other in ray_compat.serve_apps().items():
            if name in self.apps:
                if not self.replace:
                    yield (
                        f"the cluster already has an app named {name!r}. Change it with `sluice "
                        "apply`, give this one another name, or pass --replace"
                    )
            elif other.route_prefix in prefixes:
                yield f"the app {name!r} has route_prefix {other.route_prefix}; choose another"
            elif other.route_prefix and prefixes and not has_proxies:
                yield (
                    f"the app {name!r} has the cluster's HTTP port to itself. For several apps to "
                    "share it, start Serve from a file with proxy_location: HeadOnly"
                )

    def _watch(self, started_serve: bool) -> None:
        """Wait to be told to stop. Until the apps have run, a failed one ends the wait too."""
        while not _told_to_stop(POLL_INTERVAL):
            ours = [app for name, app in ray_compat.serve_apps().items() if name in self.apps]
            if failures := [app.failure for app in ours if app.failure]:
                raise ConfigError(*failures)
            if all(app.running for app in ours):
                where = f"at {self.url}" if started_serve else "with the cluster's own http_options"
                _say(f"{self.app} is listening {where}. Ctrl-C drains it and stops.")
                _told_to_stop(None)

    def _stop(self, started_serve: bool, timeout: float) -> None:
        """Drain and remove this file's apps, and Serve too if it was started for them alone."""
        _say("Stopping once running requests have finished. A second Ctrl-C stops at once.")
        if not self.address or (started_serve and not self._others_have_come()):
            ray_compat.stop_serve(timeout)
            return
        ray_compat.remove_apps(self.apps)
        deadline = time.monotonic() + timeout
        while ray_compat.serve_apps().keys() & self.apps.keys() and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)

    def _others_have_come(self) -> bool:
        return ray_compat.serve_is_running() and bool(ray_compat.serve_apps().keys() - self.apps)


def _told_to_stop(timeout: float | None) -> bool:
    """Wait up to `timeout` seconds for standard input to be closed, and return whether it is."""
    return bool(select.select([sys.stdin], [], [], timeout)[0])


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        os.write(sys.stderr.fileno(), f"sluice: {text}\n".encode())


def main() -> None:
    sys.path.append(str(Path.cwd()))  # for a user's policies and plugins
    launch = Launch(**pickle.load(sys.stdin.buffer))
    try:
        launch.run()
    except ConfigError as error:
        ray.shutdown()  # first, so that its last lines do not bury the error
        sys.exit("\n".join(f"error: {problem}" for problem in error.problems))


if __name__ == "__main__":
    main()
