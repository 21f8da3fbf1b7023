"""Lists this machine's NVIDIA GPUs, by what `nvidia-smi` says."""

import csv
import subprocess
from dataclasses import dataclass

TIMEOUT = 30  # seconds

_QUERY = "--query-gpu=index,name,driver_version,compute_cap,memory.total,memory.used"


@dataclass(frozen=True)
class Gpu:
    """One GPU. A number that the driver does not give is None."""

    index: str
    name: str
    driver: str
    capability: float | None
    memory: float | None  # in MiB
    used: float | None


class DriverError(Exception):
    """`nvidia-smi` is installed, and does not work."""


def list_gpus() -> list[Gpu]:
    """Return this machine's GPUs, of which there are none if NVIDIA's driver is not installed."""
    argv = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(argv, capture_output=True, text=True, timeout=TIMEOUT)
    except FileNotFoundError:
        return []
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(str(error)) from None
    rows = [row for row in csv.reader(done.stdout.splitlines(), skipinitialspace=True) if row]
    if done.returncode or any(len(row) != _QUERY.count(",") + 1 for row in rows):
        raise DriverError(" ".join((done.stdout + done.stderr).split())[:300])
    return [Gpu(index, name, driver, *map(number_in, rest)) for index, name, driver, *rest in rows]


def number_in(text: str) -> float | None:
    """Return the number that the driver has printed, or None for a text such as `[N/A]`."""
    try:
        return float(text)
    except ValueError:
        return None
