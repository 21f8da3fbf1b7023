"""Requests that crash engines, and the others that are on those engines."""

import asyncio
import json

import openai
import pytest

from router.relay.suspects import MAX_TRIAL_WAIT, REMEMBERED_SECONDS
from tests.router.rig import HELLO, ScaledClock, backend, until
from tests.router.scripted import after, answer, chunk, drop, event, reply, stream

# The engines here go by `prompt`, on any route.
POISON = {"model": "chat", "messages": HELLO, "stream": True, "extra_body": {"prompt": "poison"}}


@pytest.fixture
def gateways():
    return 2


class Pool:
    """Engines that each hold all their requests until `finish`, and fail them all at a poison."""

    def __init__(self, dying=drop):
        self.engines, self.crashed = [], []
        self.finish = asyncio.Event()
        self._dying = dying

    async def start(self, rig, count):
        for _ in range(count):
            engine = await rig.scripted()
            engine.script = self._script(engine)
            self.engines.append(engine)
        await rig.start(*self.engines)

    def sent(self, prompt):
        return sum(engine.prompts.count(prompt) for engine in self.engines)

    def _script(self, engine):
        dead = asyncio.Event()

        async def script(request):
            if json.loads(await request.read())["prompt"] == "poison" and not dead.is_set():
                self.crashed.append(engine)
                engine.health = reply(503)
                dead.set()
            while not (dead.is_set() or self.finish.is_set()):
                await asyncio.sleep(0.002)
            return await (self._dying if dead.is_set() else answer)(request)

        return script


@pytest.mark.parametrize(
    "dying",
    [drop, reply(500), stream(event({"error": {"code": 500}}))],
    ids=["its process", "its core", "its core, in a stream"],
)
async def test_a_request_crashes_two_engines_whatever_its_client_does(rig, dying):
    pool = Pool(dying)
    await pool.start(rig, 6)
    with pytest.raises(openai.InternalServerError, match="two engines") as raised:
        await rig.openai().with_options(max_retries=5).chat.completions.create(**POISON)
    assert raised.value.response.headers["x-should-retry"] == "false"
    await rig.at_rest()
    for ingress in [*rig.gateways, await rig.add_gateway()]:
        await rig.through(ingress).in_step()
        with pytest.raises(openai.UnprocessableEntityError, match="two engines"):
            await rig.openai().with_options(max_retries=5).chat.completions.create(**POISON)
    assert (len(pool.crashed), pool.sent("poison")) == (2, 2)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.slow
async def test_other_tenants_requests_are_retried_and_not_blamed(rig, streamed):
    pool = Pool()
    await pool.start(rig, 3)
    rig.through(rig.gateways[1])
    others = [
        await rig.begin(f"sound {n}", {"x-sluice-tenant": "ab"[n % 2]}, stream=streamed)
        for n in range(24)
    ]
    await until(lambda: sum(len(engine.requests) for engine in pool.engines) == 24)
    poison = await rig.through(rig.gateways[0]).begin("poison", stream=streamed)
    await until(lambda: pool.crashed)
    await asyncio.wait([poison], timeout=0.2)  # it may have to wait for the others' trials
    pool.finish.set()
    assert (await poison).status == 502
    assert {each.status for each in await asyncio.gather(*others)} == {200}
    again = [await rig.complete(f"sound {n}", stream=streamed) for n in range(24)]
    assert ({each.status for each in again}, len(pool.crashed)) == ({200}, 2)


async def test_a_request_that_shares_both_crashes_is_not_blamed(rig):
    pool = Pool()
    await pool.start(rig, 3)
    first, second, third = pool.engines
    await rig.publish(first)
    other = await rig.begin("sound", {"x-sluice-tenant": "other"})
    poison = await rig.through(rig.gateways[1]).begin("poison")
    await until(lambda: pool.crashed)
    await rig.publish(second)
    await until(lambda: second.requests)
    await asyncio.wait([poison], timeout=0.2)
    assert len(second.requests) == 1
    pool.finish.set()
    assert (await poison).status == 502
    await rig.publish(third)
    assert (await other).status == 200


@pytest.mark.slow
async def test_long_requests_outlive_two_engines_that_are_killed_in_quick_succession(rig):
    rig.clock = ScaledClock(1)
    kills = asyncio.Event(), asyncio.Event()
    doomed = [await rig.scripted(after(kill, drop)) for kill in kills]
    spare = await rig.scripted()
    await rig.start(doomed[0])
    requests = [await rig.begin(f"sound {n}") for n in range(3)]
    for engine, kill, following in zip(doomed, kills, (doomed[1], spare), strict=True):
        await until(lambda engine=engine: len(engine.requests) == 3)
        if engine is doomed[0]:
            rig.clock.advance(50)
        await rig.publish(backend(engine, draining=True), following)
        kill.set()
    assert [each.status for each in await asyncio.gather(*requests)] == [200] * 3


async def test_a_stream_that_cannot_be_retried_is_known_when_its_client_sends_it_again(rig):
    engines = [await rig.scripted(stream(chunk(), drop)) for _ in range(4)]
    await rig.start(*engines)
    for ingress in rig.gateways:
        await rig.through(ingress).in_step()
        assert "error" in (await rig.complete(stream=True)).events[-1]
        await rig.at_rest()
    assert (await rig.complete(stream=True)).status == 422
    assert sum(len(engine.requests) for engine in engines) == 2


async def test_a_new_router_learns_of_the_refused(rig):
    await rig.start(*[await rig.scripted(drop) for _ in range(2)])
    assert (await rig.complete()).status == 502
    await rig.kill_router()
    await rig.replace_router()
    await rig.in_step()
    await rig.through(await rig.add_gateway()).in_step()
    assert (await rig.complete()).status == 422


async def test_a_new_router_grants_the_trials_that_were_waiting(rig):
    killed, finish = asyncio.Event(), asyncio.Event()
    doomed, spare = await rig.scripted(after(killed, drop)), await rig.scripted(after(finish))
    await rig.start(doomed)
    requests = [await rig.begin(tenant, {"x-sluice-tenant": tenant}) for tenant in "ab"]
    await until(lambda: len(doomed.requests) == 2)
    await rig.publish(backend(doomed, draining=True), spare)
    killed.set()
    await until(lambda: spare.requests and rig.gateways[0].cable.to_router.count(b"Wanted") == 2)
    await rig.kill_router()
    await rig.replace_router()
    finish.set()
    async with asyncio.timeout(MAX_TRIAL_WAIT / 2):
        assert [each.status for each in await asyncio.gather(*requests)] == [200, 200]


async def test_a_refusal_ends(rig):
    rig.clock = ScaledClock(1)
    engines = [await rig.scripted() for _ in range(2)]
    for engine in engines:
        engine.script = drop
    await rig.start(*engines)
    assert [(await rig.complete()).status for _ in range(2)] == [502, 422]
    for engine in engines:
        engine.script = answer
    rig.clock.advance(REMEMBERED_SECONDS + 1)
    assert (await rig.complete()).status == 200


@pytest.mark.slow
async def test_a_request_that_has_passed_its_trial_survives_another_crash(rig):
    rig.clock = ScaledClock(1)

    async def crash_much_later(request):
        rig.clock.advance(30)
        await drop(request)

    scripts = [answer, crash_much_later, drop]
    await rig.start(*[await rig.scripted(lambda r: scripts.pop()(r)) for _ in range(3)])
    assert ((await rig.complete()).status, scripts) == (200, [])


async def test_errors_from_engines_that_stay_up_refuse_nothing(rig):
    await rig.start(*[await rig.scripted(reply(500)) for _ in range(2)])
    assert [(await rig.complete()).status for _ in range(3)] == [500] * 3
