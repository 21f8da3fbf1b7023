"""The history of an app's changes, which is kept in `history.json`.

An entry holds the whole config that it put in force, so that a rollback can return to it. That may
include secrets, as `config.json` may, so only an entry's lines of changes are ever shown.
"""

import logging
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import msgspec
from pydantic import ValidationError

from router.config.state_files import NewerFormatError, StateError, read_json, write_json
from serving.config.root import Config
from serving.config.show import abridged, differences
from serving.live_config import Args, as_json, checked

logger = logging.getLogger("sluice")

# Users keep history.json, so any change to it needs a new version, and a way to upgrade.
FORMAT_VERSION = 1
CONFIGS_KEPT = 100
NOTES_KEPT = 1000  # counted apart, so that a run of new keys pushes out no config
MAX_BYTES = 8 * 2**20  # the file is written whole at each change
LINES_KEPT = 50  # of one entry's changes

DEPLOY = "deploy"
RESUME = "resume"  # a start has kept live changes, which the entry lists against the file
ROLLBACK = "rollback"


class Entry(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """One change. It is a note if it left the config as it was, as a new key does."""

    number: int
    at: datetime
    action: str  # such as "apply", or "rollback chat"
    changes: list[str]
    file: str | None = None  # the path that `sluice apply` was given
    args: Args | None = None  # the config, as written; None in a note

    @cached_property
    def size(self) -> int:
        return len(msgspec.json.encode(self))

    @property
    def went_back(self) -> bool:
        """Whether the entry is a rollback, or may be carrying one over a start."""
        return self.action.startswith((ROLLBACK, RESUME))

    @property
    def config(self) -> Config | None:
        """The entry's config, or None if it has none that this release accepts."""
        try:
            return checked(self.args) if self.args else None
        except ValidationError:
            return None


class _Saved(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    entries: list[Entry]


class History:
    """One app's entries, oldest first. Raises StateError if its file cannot be read.

    A change is in force before it is recorded. So a failed write undoes nothing: it is reported in
    `problem`, and the next write makes up for it.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "history.json"
        self.entries = self._load()
        self.problem: str | None = None

    def record(
        self, action: str, changes: list[str], args: Args | None, file: str | None = None
    ) -> None:
        """Add an entry for a config that has been put in force."""
        number = self.entries[-1].number + 1 if self.entries else 1
        now = datetime.now(UTC).replace(microsecond=0)
        lines = abridged(changes, LINES_KEPT)
        self.entries.append(Entry(number, now, action, lines, file, args and as_json(args)))
        self._forget_oldest()
        try:
            write_json(self._path, _Saved(FORMAT_VERSION, self.entries))
            self.problem = None
        except OSError as error:
            self.problem = f"the latest changes are not saved in {self._path}: {error}"
            logger.warning("WARNING: %s", self.problem)

    def note(self, action: str, changes: list[str]) -> None:
        """Add an entry for a change that is no part of the config."""
        self.record(action, changes, None)

    def record_start(self, deployed: Args, live: Args) -> None:
        """Record what is new about a start from the file `deployed`, with `live` in force."""
        deployed, live = as_json(deployed), as_json(live)
        is_new = not self.last_deploy or self.last_deploy.args != deployed
        if is_new and live != deployed:  # the file is noted, but the live changes stay over it
            self.record(DEPLOY, [], deployed)
        if (is_new and live == deployed) or self.with_config[-1].args != live:
            self._record_next(DEPLOY if live == deployed else RESUME, live)

    @property
    def with_config(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.args]

    @property
    def last_deploy(self) -> Entry | None:
        return next((e for e in reversed(self.entries) if e.action == DEPLOY), None)

    def args_at(self, number: int) -> Args | None:
        """Return the config that was in force after an entry, or None if that is not kept."""
        args = None
        for entry in self.entries:
            args = entry.args or args
            if entry.number == number:
                return args
        return None

    def _record_next(self, action: str, args: Args) -> None:
        before = self.with_config[-1].config if self.with_config else None
        self.record(action, differences(before, checked(args)) if before else [], args)

    def _forget_oldest(self) -> None:
        """Keep the newest entries that fit, and always the live config and the deployed one."""
        always = {entry.number for entry in (self.last_deploy, *self.with_config[-1:]) if entry}
        kept: list[Entry] = []
        notes: list[Entry] = []  # they stay only with the config that was in force at their time
        config_count = note_count = size = 0
        for entry in reversed(self.entries):
            size += entry.size
            if entry.args:
                config_count += 1
                if entry.number in always or (config_count <= CONFIGS_KEPT and size <= MAX_BYTES):
                    kept += [*notes, entry]
                notes = []
            elif (note_count := note_count + 1) <= NOTES_KEPT:
                notes.append(entry)
        self.entries = kept[::-1]

    def _load(self) -> list[Entry]:
        try:
            return read_json(self._path, _Saved, FORMAT_VERSION).entries
        except (FileNotFoundError, NotADirectoryError):
            return []
        except NewerFormatError as error:
            raise StateError(f"cannot read the history, {self._path}: {error}") from None
        except (OSError, ValueError) as error:
            raise StateError(
                f"cannot read the history, {self._path}: {error}. Repair it, or delete it to begin "
                "a new one"
            ) from None
