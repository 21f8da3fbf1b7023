"""`python -m serving.simulated`: runs the simulated engine until it is signalled."""

import signal
import sys

from aiohttp import web

from serving.simulated.options import Options, parser
from serving.simulated.server import create_app


def serve(options: Options) -> None:
    print(
        f"Simulated engine for {options.name} at http://{options.host}:{options.port}: "
        f"speed {options.speed:g}, KV memory for {options.limits.kv_tokens:,} tokens",
        flush=True,
    )
    web.run_app(
        create_app(options),
        host=options.host,
        port=options.port,
        backlog=2048,  # as in vLLM, so that a burst of connections is not made to retry
        shutdown_timeout=0.1,  # whoever sends the signal has drained the engine first
        access_log=None,
        print=None,
    )


def idle(options: Options) -> None:
    """Stand in for a `--headless` worker of a multi-node engine, which serves nothing itself."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    print(f"Simulated worker for {options.name}", flush=True)
    signal.pause()


if __name__ == "__main__":
    options = Options(**vars(parser().parse_args()))
    if options.headless:
        idle(options)
    else:
        serve(options)
