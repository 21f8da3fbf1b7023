"""Finds the later changes that applying a file would undo.

A file is compared with its **base**, the entry of the history that it was edited from. Where the
file differs from the live config and not from its base, its author has changed nothing, and someone
else has.
"""

from collections.abc import Sequence

from serving.config.root import Config
from serving.config.show import Change, changes, distance
from serving.fleet.history import Entry, History
from serving.live_config import Args, LiveConfig, Start, as_json
from serving.plan.records import Revision


def start_of(live: LiveConfig, history: History) -> Start:
    """Return what an app starts with. The file that was last applied counts as unchanged too.

    So a lost head does not bring back a revision that was applied and then rolled back.
    """
    start = live.start()
    files = _files_since_deploy(history)
    applied = files[-1] if files else None
    if applied and applied.file and applied.args == as_json(start.args) == as_json(live.deployed):
        latest = history.with_config[-1]
        if latest.args and latest.config and latest.args != applied.args:
            return live.resuming(latest.args, latest.at)
    return start


def base_of(file: str, args: Args, history: History) -> Entry | None:
    """Return the entry in which this path was last applied, or else the file most like it."""
    files = _files_since_deploy(history)
    if own := [entry for entry in files if entry.file == file]:
        return own[-1]
    written = as_json(args)
    return min(files, key=lambda entry: distance(entry.args or {}, written), default=None)


def undone_changes(base: Entry, new: Config, live: Config, history: History) -> list[str]:
    """Return a line for each change since `base` that the new config would undo unasked."""
    old = base.config
    if not old:
        return []
    edited = {change.path for change in changes(old, new)}
    later = [entry for entry in history.with_config if entry.number > base.number]
    lines = []
    for change in changes(live, new):
        path = change.path
        if any(path[: depth + 1] in edited for depth in range(len(path))):
            continue
        entry = _last_to_make(change, later)
        if not entry:
            lines.append(change.line)
        elif not (entry.went_back and _is_another_try(change, old, new)):
            made_by = f"{entry.action} {entry.file or ''}".strip()
            lines.append(f"{change.line} (undoes entry {entry.number}, {made_by})")
    return lines


def _files_since_deploy(history: History) -> list[Entry]:
    """Return the last deploy and the files applied since. It has no path, so may be any file."""
    deploy = history.last_deploy
    if not deploy:
        return []
    return [deploy, *(e for e in history.entries if e.file and e.number > deploy.number)]


def _last_to_make(change: Change, entries: Sequence[Entry]) -> Entry | None:
    """Return the last entry that changed this setting, a part of it, or what it is a part of."""
    path = ".".join(change.path) + "."
    for entry in reversed(entries):
        paths = (line.partition(": ")[0] + "." for line in entry.changes)
        if any(path.startswith(other) or other.startswith(path) for other in paths):
            return entry
    return None


def _is_another_try(change: Change, old: Config, new: Config) -> bool:
    """Return whether a change is to a model whose launch settings the file's author has edited.

    After a rollback, that is a corrected revision, and not the one that was rolled back.
    """

    def revision_in(config: Config) -> str | None:
        models = (m for m in config.models if ("models", m.name) == change.path[:2])
        return next((Revision.of(m, config.resolve_device()).hash for m in models), None)

    return revision_in(old) != revision_in(new)
