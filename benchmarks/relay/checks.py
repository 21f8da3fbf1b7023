"""Tries Sluice as shipped at its limits: `python -m benchmarks.relay.checks`.

The checks `long`, `open` and `vllm` share one cluster, and `long` runs beside the other two. The
exit status is 1 if any misses its target.
"""

import argparse
import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from typing import Any

import uvloop

from benchmarks.processes import Server, prepare_to_run_servers, serve_run
from benchmarks.relay import long_stream, real_vllm, scale_up, startup
from benchmarks.relay.crowd import Crowd, gated_model
from benchmarks.relay.report import Finding
from benchmarks.relay.systems import paced_engine, shipped

ON_ONE_CLUSTER = {"long", "open", "vllm"}
CHECKS = [*sorted(ON_ONE_CLUSTER), "scale", "startup"]


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    prepare_to_run_servers()
    findings = uvloop.run(_on_one_cluster(options)) if ON_ONE_CLUSTER & {*options.only} else []
    if "scale" in options.only:
        findings.append(uvloop.run(scale_up.measure()))
        print(findings[-1])
    if "startup" in options.only:
        findings.append(startup.measure(options.rounds))
        print(findings[-1])
    return 0 if all(finding.met for finding in findings) else 1


async def _on_one_cluster(options: argparse.Namespace) -> list[Finding]:
    """Start Sluice and its engines, run the checks that share them, and print each finding."""
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(paced_engine())
        models: list[dict[str, Any]] = [{"name": "chat", "endpoints": [engine.url]}]
        models += [gated_model(name, engine) for name in ("gated", "long")]
        vllm = stack.enter_context(real_vllm.engine()) if "vllm" in options.only else None
        if vllm:
            models.append({"name": real_vllm.MODEL, "endpoints": [vllm.url]})
        patient = {"defaultRequestTTL": "none"}  # so that a slow machine rejects nothing
        document = shipped(models=models, flowControl=patient, gateways=options.gateways)
        sluice = stack.enter_context(serve_run(document))
        sluice.wait_for("/ready/chat")
        findings = []
        async for finding in _findings(options, sluice, engine, vllm):
            print(finding, flush=True)
            findings.append(finding)
        return findings


async def _findings(
    options: argparse.Namespace, sluice: Server, engine: Server, vllm: Server | None
) -> AsyncIterator[Finding]:
    long = None
    if "long" in options.only:
        long = asyncio.create_task(long_stream.measure(sluice, options.seconds))
    if "open" in options.only:
        async for finding in Crowd(sluice, engine, options.requests, options.gateways).findings():
            yield finding
    if vllm:
        yield await asyncio.to_thread(real_vllm.measure, sluice, vllm, options.rounds)
    if long:
        yield await long


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.relay.checks")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--seconds", type=int, default=600, help="the length of the long stream")
    parser.add_argument("--requests", type=int, default=10_000, help="how many to open at once")
    parser.add_argument("--gateways", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3, help="the rounds of vllm and startup")
    return parser


if __name__ == "__main__":
    sys.exit(main())
