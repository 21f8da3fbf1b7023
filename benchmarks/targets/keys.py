"""The floods again, now sent by a colleague: another API key of the light key's own tenant."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.targets.bench import Bench
from benchmarks.targets.figures import Figure
from benchmarks.targets.floods import FLOODS, Trial, trials
from benchmarks.targets.setups import DEFAULT, NO_GATE, Setup
from serving.simulation import Request, assign, percentile

TEAM = "team"
RIVAL = "rival"
MANY_KEYS = 100
TTFT = "light key's p99 TTFT"


def colleagues(bench: Bench) -> Iterator[Figure]:
    """Is a key quick beside a colleague's flood, and does another tenant keep its share?"""
    pending = {}
    for trial in trials(bench, usual=("chat", "code", "reasoning", "documents", "few-slots")):
        light = assign(trial.light, tenant=TEAM, key="light")
        alone = replace(trial, heavy=assign(trial.heavy, tenant=TEAM, key="heavy"), light=light)
        # The same flood comes from another tenant as well, drawn anew.
        other = Trial.draw(replace(bench, seed=bench.seed + 1000), trial.name)
        rival = assign(other.heavy, tenant=RIVAL)
        beside = replace(alone, heavy=[*alone.heavy, *rival])
        one_key = replace(
            beside, heavy=assign(beside.heavy, key=None), light=assign(light, key=None)
        )
        many_keys = replace(beside, heavy=[*_spread(alone.heavy), *rival])
        pending[trial.name] = (
            bench.each(partial(_measure, alone), bench.chosen([NO_GATE])),
            *(
                bench.each(partial(_measure, run), [DEFAULT])
                for run in (beside, one_key, many_keys)
            ),
        )
    for flood, ((alone_ttft, _), (ttft, share), (_, usual), (_, against_many)) in pending.items():
        yield Figure(f"Colleague's flood, {flood}", TTFT, "s", alone_ttft, at_most=0.25)
        name = f"The same and a rival's, {flood}"
        yield Figure(name, TTFT, "s", ttft, at_most=0.25)
        for keys, shares in (("two", share), (MANY_KEYS, against_many)):
            change = {setup: abs(shares[setup] / usual[setup] - 1) for setup in shares}
            yield Figure(name, f"change in rival's share, {keys} keys", "%", change, at_most=0.03)


def _spread(requests: list[Request]) -> list[Request]:
    return [replace(each, key=f"heavy-{n % MANY_KEYS}") for n, each in enumerate(requests)]


def _measure(trial: Trial, setup: Setup) -> tuple[float, ...]:
    """Return the light key's p99 TTFT, and the rival's share of the service."""
    run = trial.run(setup)
    flood = FLOODS[trial.name]
    own = (result for result in run.results if result.request.key == "light")
    ttfts = [(r.first_token_at or flood.duration) - r.request.arrival for r in own]
    service = run.service(flood.warm_up)
    return percentile(ttfts, 99), service.get(RIVAL, 0) / sum(service.values())
