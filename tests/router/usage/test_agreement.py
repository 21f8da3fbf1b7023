"""The bill, the budgets and status agree to the unit, whatever happens to the Router and prices."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from decimal import ROUND_HALF_UP, Decimal

import pytest

from router.config.keys import hash_of
from router.config.routing import Access
from router.flow.config import Limits, Prices, TenantLimits, TokenWeights
from router.usage.carryover import RECOUNT_INTERVAL
from tests.router.rig import ADMIN, ScaledClock, backend, config, model, until
from tests.router.scripted import DONE, chunk, stream
from tests.router.usage.ledgers import row, select, write

BUDGETS = {"tokensPerMonth": "1T", "costPerDay": "1G", "costPerMonth": "1G"}
KEYS = {hash_of(name.encode()): name for name in ("ann", "bo")}
PRICES = ["0", "0.01875", "0.15", "0.333333", "2.5", "75"]


def draw_tariffs(draw):
    """Return each model's input, cached and output prices, and its two weights, as written."""
    return {
        name: (
            *sorted(draw.choices(PRICES, k=2), key=float, reverse=True),
            draw.choice(PRICES),
            *draw.choices(["0", "0.25", "1", "4"], k=2),
        )
        for name in ("chat", "big")
    }


def settings(tariffs):
    models = {
        name: replace(
            model(),
            prices=Prices(input=full, cachedInput=cached, output=output),
            token_weights=TokenWeights(input=weights[0], output=weights[1]),
        )
        for name, (full, cached, output, *weights) in tariffs.items()
    }
    return replace(
        config(tenants=["t"], **models),
        access=Access(dict.fromkeys(KEYS, "t"), key_names=KEYS),
        limits={"t": TenantLimits(**BUDGETS, models=[{"name": "big"} | BUDGETS])},
        key_limits={("t", "ann"): Limits(**BUDGETS)},
    )


def owed(tariff, prompt, cached, output):
    """Reckon a request's weighted tokens and its cost in billionths, apart from the product."""
    full_price, cached_price, output_price, input_weight, output_weight = map(Decimal, tariff)
    cost = (prompt - cached) * full_price + cached * cached_price + output * output_price
    nanos = int((cost * 1000).quantize(1, ROUND_HALF_UP))
    return Counter(tokens=round(prompt * input_weight + output * output_weight), nanos=nanos)


async def check(rig, expected):
    await rig.at_rest()
    limits = (await rig.get("/admin/status", ADMIN)).json["limits"]["t"]
    for scope, query, own in [
        ("t", "tenant=t", limits),
        ("big", "model=big", limits["models"]["big"]),
        ("ann", "key=ann", limits["keys"]["ann"]),
    ]:
        bill = (await rig.get(f"/admin/usage?{query}", ADMIN)).json["total"]
        tokens, cost = expected[scope]["tokens"], expected[scope]["nanos"] / 10**9
        assert bill["weightedTokens"] == own["tokensPerMonth"]["used"] == tokens
        assert bill["cost"] == own["costPerMonth"]["used"] == own["costPerDay"]["used"] == cost


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_they_agree_through_restarts_and_new_prices(rig, path, seed):
    draw = random.Random(seed)
    expected = {name: Counter() for name in ("t", "chat", "big", "ann", "bo")}
    script = None
    engines = {name: await rig.scripted(lambda r: script(r)) for name in ("chat", "big")}
    backends = [backend(engine, name) for name, engine in engines.items()]
    tariffs = draw_tariffs(draw)

    async def put_in_force():
        rig.offer(backends, settings(tariffs))
        await rig.publish(*backends)

    async def upset():
        nonlocal tariffs
        if draw.random() < 0.3:
            tariffs = draw_tariffs(draw)
            await put_in_force()
        if draw.random() < 0.15:
            await rig.kill_router()
            await rig.replace_router()

    rig.ledger = path
    rig.set_timings(silent_heartbeats=10**6)
    await rig.start(*backends, chat=model(), big=model())
    await put_in_force()
    for _ in range(12):
        name, key = draw.choice(["chat", "big"]), draw.choice(["ann", "bo"])
        prompt, output = draw.randint(1, 3000), draw.randint(1, 900)
        cached = draw.choice([0, draw.randint(0, prompt)])
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        script = stream(ended := asyncio.Event(), chunk(finish="stop", usage=usage), DONE)
        sent = len(engines[name].requests)
        request = await rig.begin(model=name, stream=True, headers={"x-api-key": key})
        await until(lambda: len(engines[name].requests) > sent)  # noqa: B023
        await upset()
        ended.set()
        assert (await request).status == 200
        for scope in ("t", name, key):
            expected[scope] += owed(tariffs[name], prompt, cached, output)
        await check(rig, expected)
        await upset()
        await check(rig, expected)
    rows = select(path, "SELECT sum(weighted_tokens), sum(cost_nanos) FROM requests")
    assert rows == [(expected["t"]["tokens"], expected["t"]["nanos"])]


async def test_a_budget_follows_what_another_router_bills_and_takes_back(rig, path, open_ledger):
    rig.ledger, rig.clock = path, ScaledClock(1)
    rig.set_timings(silent_heartbeats=10**6)
    await rig.start(engine := await rig.scripted())
    rig.offer([engine], replace(config(), limits={"t": TenantLimits(tokensPerMonth=1000)}))
    await rig.publish(engine)
    other = open_ledger()

    def used_after_a_while():
        rig.clock.advance(RECOUNT_INTERVAL)
        return rig.router.snapshots.accounts(rig.clock.now)[0].limits["tokensPerMonth"].used

    for billed, total in [(row("t", output_tokens=90, provisional=True), 100), (row("t"), 13)]:
        billed.id = 1
        write(other, [billed])
        await until(lambda: other.flush() or used_after_a_while() == total)  # noqa: B023
