"""The text of a first config, with the comments that a YAML writer would lose."""

import json
import textwrap
from collections.abc import Sequence

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ADDRESS = """\
# `sluice check FILE` shows every setting, and `sluice apply FILE` changes the running app.
http_options: {host: 127.0.0.1, port: 8000}
"""

_FAST_FRONT = r"""
# Serve's fast front, HAProxy (Linux only). Serve reads these only when it starts its controller.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      # With splicing, HAProxy misses a waiting client's departure, and needs more open files.
      # Serve has no flag for that alone.
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n  no option splice-request\n  no option splice-response"
      RAY_SERVE_HAPROXY_MAXCONN: "0"  # as many connections as `ulimit -Hn` allows, not 4,096
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"  # or a reload would cut streams after 2 minutes
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"  # for HAProxy to reload; at 30, Ctrl-C is slow
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "20"  # or a busy machine fails to start
      RAY_worker_niceness: "0"  # at Ray's 15, any other busy process starves the relay
"""  # noqa: E501

_APPLICATION = """
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      models:
        - name: chat  # what clients send as "model"
"""

_OBJECTIVES = """\
      objectives:  # a request names one in its x-sluice-objective header
        - {name: interactive, priority: 10, ttft: 1s}
        - {name: batch, priority: -10, ttl: none}
"""

SIMULATED = """\
# These answer with made-up words. For a real model, put `model: NAME` in place of `roles`.
roles:
  - {name: server, engine: simulated}
"""


def on_vllm(model: str) -> str:
    flags = "{max-model-len: 2048}" if model == SMALL_MODEL else "{}"
    return f"""\
model: {_quoted(model)}
roles:
  - name: server
    engineArgs: {flags}  # the flags of `vllm serve`
"""


def at_endpoints(model: str, urls: Sequence[str]) -> str:
    return f"""\
model: {_quoted(model)}  # what the servers call it
endpoints: [{", ".join(map(_quoted, urls))}]
# apiKey: {{fromEnv: UPSTREAM_API_KEY}}
"""


def config_text(way_to_serve: str, fast_front: bool) -> str:
    front = _FAST_FRONT if fast_front else ""
    return _ADDRESS + front + _APPLICATION + textwrap.indent(way_to_serve, " " * 10) + _OBJECTIVES


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
