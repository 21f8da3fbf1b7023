"""Keeps an app's live changes on disk, and decides whether a start resumes or replaces them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from policies.registry import ALREADY_CHECKED
from policies.settings import describe
from router.config.state_files import (
    NewerFormatError,
    StateError,
    read_json,
    remove,
    write_json,
)
from serving.config.file import IMPORT_PATHS
from serving.config.root import Config
from serving.config.show import abridged, differences

# Users keep config.json, so any change to it needs a new version, and a way to upgrade.
FORMAT_VERSION = 1
CHANGES_SHOWN = 10
_WHEN = "%Y-%m-%d %H:%M UTC"

Args = dict[str, Any]


class _Saved(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """The content of config.json, which exists only while the live config is not the file's."""

    version: int
    changed_at: datetime
    deployed: Args  # what the app was last deployed with
    live: Args


@dataclass(frozen=True)
class Start:
    """The config that an app starts with."""

    args: Args
    config: Config
    notice: str | None = None  # tells the user of live changes that are resumed or replaced
    replaced: Args | None = None  # the live config, if some of its changes give way to the file


class LiveConfig:
    """One app's access to `config.json`. `deployed` is the `args` of the file that it runs from.

    Every method raises StateError if the file cannot be read or written.
    """

    def __init__(self, app: str, deployed: Args) -> None:
        self._app = app
        self.deployed = deployed
        self._file = Start(deployed, checked(deployed))
        self.folder = Path(self._file.config.state_dir).expanduser() / app
        self._path = self.folder / "config.json"
        self._replaced_path = self.folder / "replaced.json"

    def start(self) -> Start:
        """Return the saved live config if the file is unchanged, and otherwise the file's."""
        saved = self._load()
        if not saved:
            return self._file
        if saved.deployed == as_json(self._file.args):
            return self.resuming(saved.live, saved.changed_at)
        return self._replacing(saved)

    def save(self, live: Args) -> None:
        """Record the live config, and return once it is on the disk."""
        deployed, live = as_json(self._file.args), as_json(live)
        saved = self._load()
        try:
            if live == deployed:
                remove(self._path)
            elif not saved or (saved.deployed, saved.live) != (deployed, live):
                write_json(self._path, _Saved(FORMAT_VERSION, datetime.now(UTC), deployed, live))
        except OSError as error:
            raise StateError(f"cannot write the live config, {self._path}: {error}") from None

    def keep_replaced(self, live: Args) -> None:
        """Keep a live config that a changed file replaces, as a file that `sluice apply` takes."""
        app = {"name": self._app, "import_path": IMPORT_PATHS[0], "args": live}
        try:
            write_json(self._replaced_path, {"applications": [app]})
        except OSError as error:
            raise StateError(f"cannot write {self._replaced_path}: {error}") from None

    def resuming(self, live: Args, changed_at: datetime) -> Start:
        """Return a start in which this live config stays in force."""
        try:
            config = checked(live)
        except ValidationError as error:
            raise self._unreadable("; ".join(describe(error))) from None
        changes = differences(self._file.config, config)
        notice = (
            f"the file is unchanged, so the live changes of {changed_at:{_WHEN}} stay in force; "
            f"`sluice apply FILE --force` goes back to the file{_listed(changes)}"
        )
        return Start(live, config, notice if changes else None)

    def _replacing(self, saved: _Saved) -> Start:
        file = self._file
        try:
            edits = set(differences(checked(saved.deployed), file.config))
            changes = differences(checked(saved.live), file.config)
            undone = [change for change in changes if change not in edits]
        except ValidationError:  # the file may have changed because the old one no longer loads
            undone = ["(they are no longer valid, and cannot be listed)"]
        if not undone:
            return file
        notice = (
            f"the file has changed, so it replaces the live changes of {saved.changed_at:{_WHEN}}, "
            f"which are kept in {self._replaced_path}{_listed(undone)}"
        )
        return Start(file.args, file.config, notice, replaced=saved.live)

    def _load(self) -> _Saved | None:
        try:
            return read_json(self._path, _Saved, FORMAT_VERSION)
        except NewerFormatError as error:
            raise StateError(f"cannot read the live config, {self._path}: {error}") from None
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise self._unreadable(str(error)) from None

    def _unreadable(self, why: str) -> StateError:
        return StateError(
            f"cannot read the live config, {self._path}: {why}. Repair it, or delete it to start "
            "from the file alone"
        )


def checked(args: Args) -> Config:
    """Return the `Config` of `args` that have passed `parse_args` before."""
    return Config.model_validate(args, context=ALREADY_CHECKED)


def as_json(args: Args) -> Args:
    """Return `args` as they are read back from JSON, whose keys are always text."""
    return msgspec.json.decode(msgspec.json.encode(args), type=Args)


def _listed(changes: list[str]) -> str:
    return ":" + "".join(f"\n  {line}" for line in abridged(changes, CHANGES_SHOWN))
