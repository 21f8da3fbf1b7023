"""Turns tracing on, if OpenTelemetry's standard variables ask for it.

Without them the SDK is never imported, so it costs a gateway neither time nor memory.
"""

import logging
import os
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from router.telemetry.spans import Tracer

logger = logging.getLogger("sluice")

_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
_GRPC_PORT = ":4317"


def tracer_from_environment() -> "Tracer | None":
    """Return a tracer, or None if none is asked for. A bad variable is only logged."""
    names = _variable("TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "none")
    if names == "none" or _variable("SDK_DISABLED") == "true":
        return None
    from router.telemetry.spans import Tracer

    try:
        return Tracer([_exporter(name.strip()) for name in names.split(",")])
    except Exception as error:
        logger.warning("Requests are not traced; check the OTEL_* variables: %s", error)
        return None


def variables_to_pass_on() -> dict[str, str]:
    """Return the variables for a cluster that is already running. Ray shows them, so no secret."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("OTEL_") and not name.endswith("_HEADERS")
    }


def _exporter(name: str) -> Any:
    """Return the exporter of this name. It reads its address, headers and the rest by itself."""
    if name == "otlp":
        # The specification's default is HTTP and Python's is gRPC, so the port settles it.
        on_grpc_port = _otlp("ENDPOINT").rstrip("/").endswith(_GRPC_PORT)
        protocol = _otlp("PROTOCOL") or ("grpc" if on_grpc_port else "http/protobuf")
        name = _OTLP_EXPORTERS.get(protocol, protocol)
    for installed in entry_points(group="opentelemetry_traces_exporter", name=name):
        return installed.load()()
    raise LookupError(f"no exporter is installed for {name!r}")


def _otlp(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
