"""One role's part of its model's traffic, as a scaling policy sees it."""

from collections.abc import Mapping
from dataclasses import dataclass

from policies.views import Load, Tokens
from router.flow.traffic import Traffic, Use
from serving.config.autoscaling import Autoscaling
from serving.config.role import Role, stage_of

ASSUMED_COLD_START = 60.0  # until one has been timed


@dataclass(frozen=True, slots=True)
class Supply:
    ready: int = 0
    starting_for: tuple[float, ...] = ()  # seconds since each of the others was ordered
    cold_start: float = ASSUMED_COLD_START


def load_of(
    role: Role,
    current: int,
    supplies: Mapping[str, Supply],
    traffic: Traffic,
    settings: Autoscaling,
) -> Load:
    stage, supply = stage_of(role.name), supplies[role.name]
    use = traffic.stages.get(stage, Use())
    # Roles of one stage share a queue, and so its load.
    peers = [other.ready for name, other in supplies.items() if stage_of(name) == stage]
    share = supply.ready / sum(peers) if any(peers) else 1 / len(peers)
    counted = [traffic.firm, traffic.sheddable] if settings.scale_for_sheddable else [traffic.firm]
    running = use.running - (0 if settings.scale_for_sheddable else use.sheddable)
    return Load(
        seconds=traffic.seconds,
        stage=stage,
        current=current,
        ready=round(share * use.ready),
        starting=tuple(max(supply.cold_start - age, 0) for age in supply.starting_for),
        cold_start=supply.cold_start,
        arrivals=share * sum(demand.arrivals for demand in counted),
        offered=_part(share, [demand.offered for demand in counted]),
        queued=share * sum(demand.queued for demand in counted),
        backlog=_part(share, [demand.backlog for demand in counted]),
        running=share * running,
        served=_part(share, [traffic.served]),
        fullness=use.fullness,
        engine_waiting=share * use.engine_waiting,
        kv_usage=use.kv_usage,
    )


def _part(share: float, amounts: list[Tokens]) -> Tokens:
    return Tokens(share * sum(a.input for a in amounts), share * sum(a.output for a in amounts))
