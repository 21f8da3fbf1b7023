"""The intervals and timeouts of the Router and its gateways. Only tests change them."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Timings:
    """How often the router does things, and how long it waits. Times are in seconds."""

    # Watching engines.

    # Between two readings of an idle engine's `/metrics`. Each reading costs vLLM about 20 ms.
    idle_metrics_interval: float = 1.0
    # A busy engine is read as often as its gate asks, and at least this often.
    max_metrics_interval: float = math.inf
    # Between two checks on an engine that is unreachable or ejected.
    recovery_interval: float = 0.25
    # Before an engine's reports are asked for again: once they have ended, and after a 404.
    reports_retry_interval: float = 1.0
    no_plugin_retry_interval: float = 300.0
    # Before an ejected engine's first trial request. Each strike doubles it, up to the maximum.
    first_trial_delay: float = 2.0
    max_trial_delay: float = 60.0
    # Between two rounds of asking the decode engines to free an abandoned prefill.
    free_prefill_interval: float = 0.5

    # Between a gateway and the Router. Silence is counted in a process's own heartbeats, so that
    # a pause of that process is not blamed on its peer.

    # Each side sends a batch at least this often, if only an empty one.
    heartbeat_interval: float = 0.25
    # A peer that sends nothing for this many heartbeats is taken to hang.
    silent_heartbeats: int = 20
    # How long requests wait for a Router. Serve takes about two minutes to replace one that hangs.
    router_wait_heartbeats: int = 720
    # How long a request for a Router's own routes, such as `/admin`, waits for one.
    admin_router_wait: float = 10.0
    # Between two tries of a gateway to connect.
    reconnect_interval: float = 0.1
    # How long a new Router waits for its gateways to find it through Serve, on a busy machine.
    gateway_wait: float = 15.0
    # Between a stream's first token and its end, a gateway reports its progress this often.
    gateway_progress_interval: float = 1.0

    # Between the first Router and the others.

    peer_interval: float = 0.2  # between two exchanges of what tenants have used
    peer_timeout: float = 3.0

    # How much of the past the telemetry holds.

    history_step: float = 2.0  # between two samples
    history_points: int = 150  # samples in the page's charts
    history_recent: int = 15  # samples behind the page's figures
    # For `sluice explain`, of each outcome, so that a flood of rejections does not evict the rest.
    requests_kept: int = 20_000


DEFAULT_TIMINGS = Timings()
