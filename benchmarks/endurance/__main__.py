"""python -m benchmarks.endurance: the fault and swap runs, and the soak. See ../README.md."""

import argparse
import asyncio
import contextlib
import math
import sys
import tempfile
from pathlib import Path

import aiohttp

from benchmarks.endurance import report, swaps
from benchmarks.endurance.app import App
from benchmarks.endurance.cluster import LocalCluster
from benchmarks.endurance.fault_run import FaultRun, Findings
from benchmarks.endurance.faults import FAULTS
from benchmarks.endurance.soak import soak
from benchmarks.processes import prepare_to_run_servers

PROBLEMS_SHOWN = 40


def main() -> None:
    options = _parser().parse_args()
    prepare_to_run_servers()
    with contextlib.ExitStack() as stack:
        home = options.keep or stack.enter_context(tempfile.TemporaryDirectory(prefix="se"))
        is_shared = {"faults", "soak"} <= {*options.runs}  # two apps at once need a proxy
        data_path = options.data_path or ("haproxy" if is_shared else "own-port")
        cluster = LocalCluster(Path(home), data_path)
        stack.enter_context(cluster.running())
        problems = asyncio.run(_run(cluster, options))
    print(f"\n{len(problems)} problems", *problems[:PROBLEMS_SHOWN], sep="\n")
    sys.exit(bool(problems))


async def _run(cluster: LocalCluster, options: argparse.Namespace) -> list[str]:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector) as http:

        async def fault_runs() -> list[str]:
            runs: list[Findings] = []
            faults = math.ceil(options.faults / len(options.gateways))
            requests = math.ceil(options.requests / len(options.gateways))
            # The soak's requests pass through the same HAProxy, and none of them may fail.
            spared = "kill HAProxy" if "soak" in options.runs else None
            only = options.only or [fault.name for fault in FAULTS if fault.name != spared]
            for nth, gateways in enumerate(options.gateways):
                app = App(f"faults{nth}", cluster, http)
                run = FaultRun(app, gateways, options.seed + nth, only, options.routers)
                runs.append(await run.run(faults, requests, options.rate))
                if app.name in cluster.apps:  # it got stuck, and holds the GPUs
                    break
            print(*report.fault_table(runs), sep="\n")
            return [problem for run in runs for problem in run.problems]

        async def soaking() -> list[str]:
            result = await soak(App("soak", cluster, http), options.minutes, options.seed)
            print(*report.soak_table(result), sep="\n")
            return result.problems

        runs = {"faults": fault_runs, "soak": soaking}
        found = await asyncio.gather(*(runs[name]() for name in runs.keys() & options.runs))
        if "swaps" in options.runs:  # afterwards, as each run counts all the placement groups
            run = swaps.SwapRun(App("swaps", cluster, http), 1, options.seed, options.only)
            swapped = await run.run(options.swap_faults, 0, swaps.RATE)
            print(*report.fault_table([swapped]), sep="\n")
            found.append(swapped.problems)
        return [problem for problems in found for problem in problems]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance")
    add = parser.add_argument
    add("runs", nargs="+", choices=["faults", "soak", "swaps"], help="faults and soak run at once")
    add("--seed", type=int, default=0)
    add("--faults", type=int, default=200, help="at least this many")
    add("--swap-faults", type=int, default=45, help="at least this many, in the swap run")
    add("--requests", type=int, default=100_000, help="at least this many")
    add("--rate", type=float, default=45, help="requests a second, under faults")
    add("--gateways", type=int, nargs="+", default=[1], help="an app for each, in turn")
    add("--routers", type=int, default=1, help="in the fault run")
    faults = [fault.name for fault in (*FAULTS, *swaps.SWAP_FAULTS)]
    add("--only", nargs="+", choices=faults, default=[], metavar="FAULT")
    add("--minutes", type=float, default=30, help="of the soak")
    add("--data-path", choices=["own-port", "haproxy", "proxy"], help="as in `sluice status`")
    add(
        "--keep",
        type=Path,
        help="an empty folder with a short path, for Ray's logs and the records",
    )
    return parser


if __name__ == "__main__":
    main()
