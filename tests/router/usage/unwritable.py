"""Starts ledgers in a folder that is full or read-only. Run it in a mount namespace of its own."""

import contextlib
import subprocess
import sys
from pathlib import Path

from router.usage.billing import Selection, sum_by
from router.usage.ledger import UsageLedger
from tests.router.usage.ledgers import kept_rows, on_disk, row, saved, write


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


@contextlib.contextmanager
def unwritable(folder, file, fault):
    if fault == "full":
        with contextlib.suppress(OSError):
            (folder / "filler").write_bytes(bytes(2**21))
        yield
        (folder / "filler").unlink()
        return
    target = file if fault == "read-only-file" else folder
    if target == file:
        mount("--bind", file, file)
    mount("-o", "remount,bind,ro", target)
    yield
    mount("-o", "remount,bind,rw", target)


def main(folder, fault):
    mount("-t", "tmpfs", "-o", "size=1m", "none", folder)
    old = saved(folder / "old" / "usage.db", [row(id=1)])
    paths = [old] if fault == "read-only-file" else [old, folder / "new" / "usage.db"]
    ledgers = {path: UsageLedger(path) for path in paths}
    with unwritable(folder, old, fault):
        for ledger in ledgers.values():
            write(ledger, [row(id=1), row(id=2)])
            assert ledger.problem and ledger.stored == 0
            totals, recent, *_ = ledger.extract(Selection(), with_recent=True)
            assert (sum_by(totals, ())[()].requests, sorted(recent)) == (2, [1, 2])
    for path, ledger in ledgers.items():
        for _ in range(2):
            ledger.flush()
        assert (ledger.problem, ledger.stored) == (None, 2)
        assert kept_rows(path) == on_disk(path).requests == 2


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
