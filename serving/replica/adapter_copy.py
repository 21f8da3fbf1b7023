"""A fixed copy of an adapter's files on this node, in a folder that is named for their content.

vLLM reads an adapter again whenever it has dropped it from memory, in the middle of a step. So what
it reads must be local, and must neither change nor vanish, as a user's own folder may.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import IO

from serving.plugins import Launch
from serving.replica import download
from serving.replica.process import EngineProcess

PATTERNS = ("adapter_*", "added_tokens.json", "new_embeddings.*")  # the files that engines read
CONFIG_FILE = "adapter_config.json"
DOWNLOAD_TIMEOUT = 600.0
_LOCK_FILE = ".lock"  # on NFS, only a lock on a file reaches other nodes


class AdapterCopy:
    """One copy, which the engines of a node share. It stays on disk while this object lives.

    Making a copy removes all those that nobody holds, so a killed actor leaves none for good.
    """

    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG_FILE).is_file():
            raise FileNotFoundError(f"there is no {folder / CONFIG_FILE}")
        store = _store()
        with _locked(store, fcntl.LOCK_EX):
            draft = Path(tempfile.mkdtemp(prefix="draft-", dir=store))
            draft_lock = _locked(draft, fcntl.LOCK_SH)
        with draft_lock:
            self.digest = _copy_files(folder, draft)
            self.path = store / self.digest
            with _locked(store, fcntl.LOCK_EX):
                draft_lock.close()
                _remove_unused(store, but=draft)
                if self.path.exists():
                    shutil.rmtree(draft)
                else:
                    draft.rename(self.path)
                weakref.finalize(self, _locked(self.path, fcntl.LOCK_SH).close)


async def fetch(source: str, launch: Launch) -> AdapterCopy:
    """Copy a folder, or a hub's repository, which is downloaded with this engine's environment."""
    folder = await asyncio.to_thread(_local_folder, source) or await _download(source, launch)
    return await asyncio.to_thread(AdapterCopy, folder)


def _local_folder(source: str) -> Path | None:
    is_local = source.startswith(("/", "~", ".")) or Path(source).exists()
    return Path(source).expanduser() if is_local else None


async def _download(source: str, launch: Launch) -> Path:
    with tempfile.TemporaryDirectory(prefix="sluice-") as private:
        link = Path(private, "adapter")
        command = [sys.executable, "-P", download.__file__, source, str(link), *PATTERNS]
        process = EngineProcess(Launch(command, env=launch.env), {}, key=None)
        try:
            ending = await asyncio.wait_for(process.wait(), DOWNLOAD_TIMEOUT)
        except TimeoutError:
            raise OSError(f"the download took over {DOWNLOAD_TIMEOUT:g} s") from None
        finally:
            await process.stop(grace=0)
        with contextlib.suppress(FileNotFoundError):
            return link.readlink()
    raise OSError(f"the download failed: {process.lines[-1] if process.lines else ending}")


def _store() -> Path:
    store = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sluice/adapters")
    store.mkdir(mode=0o700, parents=True, exist_ok=True)
    return store


def _copy_files(folder: Path, draft: Path) -> str:
    """Copy an adapter's files, and return a digest of the copies."""
    digest = hashlib.sha256()
    for file in sorted(f for pattern in PATTERNS for f in folder.glob(pattern) if f.is_file()):
        with shutil.copyfile(file, draft / file.name).open("rb") as copied:
            digest.update(os.fsencode(file.name) + hashlib.file_digest(copied, "sha256").digest())
    return digest.hexdigest()[:16]


def _remove_unused(store: Path, but: Path) -> None:
    for folder in list(store.iterdir()):
        if folder != but and folder.is_dir():
            with contextlib.suppress(OSError):  # as when it is held
                _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB).close()
                # Renamed first, so that half a copy is never taken for a whole one.
                shutil.rmtree(folder.rename(store / f"unused-{secrets.token_hex(8)}"))


def _locked(folder: Path, mode: int) -> IO[bytes]:
    """Lock a folder, until the file that is returned is closed."""
    with contextlib.ExitStack() as close_on_error:
        lock = close_on_error.enter_context((folder / _LOCK_FILE).open("a+b"))
        fcntl.flock(lock, mode)
        close_on_error.pop_all()
        return lock
