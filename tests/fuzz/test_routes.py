"""Schemathesis on `docs/openapi.yaml`, against the real app and the real admin operations.

No generated config can do harm: the Fleet has no keeper and makes no pass, the Router connects only
to this test's engine and reads no secret, and the home folder is a temporary one.
"""

import asyncio
import json
import logging
import re
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import requests
import schemathesis
import yaml
from aiohttp import web
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from router.api.server import router_routes
from router.batches.routes import Routes
from router.config.secrets import SecretRef
from router.engines.connection import NoConnection, Session
from router.gateway import GatewayApp
from router.request.body import CHUNKED_ROUTES, Route
from serving.fleet.operations import Admin
from serving.plan.planner import plan
from tests.fuzz.budget import draws, examples
from tests.fuzz.mutations import documents, garbled, mutated
from tests.router.rig import ADMIN, TOKEN, Rig, until
from tests.router.scripted import WHOLE, answer
from tests.serving.fleet.fakes import reconciler_without_ray

DOCUMENT = Path(__file__).parents[2] / "docs/openapi.yaml"
REAL_NAMES = ("existing", "default", "batch", "chat", "small-0-one-0-0", "index.html")
PATIENCE = 30


class RealFleet:
    async def start(self, args):
        self.args = args
        self._fleet = reconciler_without_ray("fuzz")
        await self._fleet.start("deploy", args)
        self._fleet.close()
        for action in plan(self._fleet.state.servings.values(), {}, set(), 0):
            action.apply(0)  # so that there are replicas, which wait for a node
        self.sync = self._fleet.sync

    async def admin(self, operation, *arguments):
        try:
            return await getattr(Admin(self._fleet), operation)(*arguments)
        except Exception:
            logging.exception("The Router would answer 503")
            raise


async def engine_script(request):
    streams = request.path in CHUNKED_ROUTES and b'"continuous_usage_stats"' in await request.read()
    return await answer(request) if streams else web.json_response(WHOLE)


@pytest.fixture
async def rig(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(SecretRef, "read", lambda _: "unread")
    connect = Session._connect

    async def only_to_the_engine(session, url, origin):
        if url != engine.url:
            raise NoConnection("not this test's engine")
        return await connect(session, url, origin)

    monkeypatch.setattr(Session, "_connect", only_to_the_engine)
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        engine = await rig.scripted(engine_script)
        [args] = documents("args.yaml")
        args["models"][2]["endpoints"] = [engine.url]
        args["aliases"][0]["targets"][1]["weight"] = 0
        rig.fleet, rig.ledger, rig.offer = RealFleet(), tmp_path / "usage.db", lambda *_: None
        await rig.fleet.start(args | {"auth": "none"})
        await rig.start()
        await until(lambda: rig.router.snapshots.can_serve("existing", None))
        await rig.start_batches(tmp_path / "batches")
        yield rig
    errors = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    assert not errors, logging.Formatter().format(errors[0])


def assert_no_fault(status, data):
    """A 503 is an answer where a model has no replica. One to a HEAD has no body."""
    assert status < 500 or (status == 503 and re.search(rb'^$|"ready":|No replica', data)), data


async def test_the_document_has_every_route(rig):
    apps = GatewayApp(rig.gateways[0].owner).own_routes, router_routes(rig.router, TOKEN, "proxy")
    served = {(route.value, "post") for route in Route}
    served |= {(r.path_format, m.lower()) for app in apps for r in app.routes for m in r.methods}
    served |= {(r.path, r.method.lower()) for r in Routes(None, None, None, None).table()}
    paths = yaml.safe_load(DOCUMENT.read_text())["paths"]
    assert {(path, method) for path in paths for method in paths[path]} == served


async def test_no_generated_request_gets_a_500_or_hangs(rig, case):
    statuses = set()

    def drive(operation, session):
        @settings(examples(8), phases=[Phase.generate])
        @given(st.one_of(map(operation.as_strategy, GenerationMode)), st.sampled_from(range(12)))
        def send(generated, choice):
            _aim(generated, choice)
            with case(generated):
                response = generated.call(rig.url, session, headers=ADMIN, timeout=PATIENCE)
                statuses.add(response.status_code)
                assert_no_fault(response.status_code, response.content)
                generated.validate_response(
                    response, checks=[content_type_conformance, response_schema_conformance]
                )
                if operation.method != "get" and operation.path.startswith("/admin"):
                    restore = session.put(
                        f"{rig.url}/admin/config", json=rig.fleet.args, headers=ADMIN
                    )
                    assert restore.status_code == 200

        send()

    with requests.Session() as session:
        session.trust_env = False
        for operation in schemathesis.openapi.from_path(DOCUMENT).get_all_operations():
            await asyncio.to_thread(drive, operation.ok(), session)
    assert statuses >= {200, 400, 404, 422}
    assert await rig.at_rest()


def _aim(generated, choice):
    """Names that exist, or nearly every request would end at a 404."""
    if generated.path_parameters and choice < len(REAL_NAMES):
        generated.path_parameters["name"] = REAL_NAMES[choice]
    if isinstance(generated.body, dict) and "model" in generated.body and choice < 10:
        generated.body["model"] = REAL_NAMES[choice % 2]
        for name in ("x-sluice-objective", "x-llm-d-model-name-rewrite")[: 2 * (choice < 8)]:
            generated.headers.pop(name, None)


async def test_whatever_config_is_taken_can_serve_and_be_shown(rig, case):
    taken = 0
    for draw in draws(100):
        args = mutated(rig.fleet.args, draw)
        with case(data := json.dumps(args, default=str)):
            put = await rig.request("PUT", "/admin/config", data=data, headers=ADMIN)
            assert put.status in (200, 400, 422), put.data
            if put.status != 200:
                continue
            taken += 1
            async with asyncio.timeout(PATIENCE):
                if (await rig.get("/ready/existing")).status == 200:
                    got = await rig.complete(model="existing", stream=draw.random() < 0.5)
                    assert_no_fault(got.status, got.data)
                for path in ("/metrics", "/admin/status", "/admin/overview", "/admin/config"):
                    assert (await rig.get(path, ADMIN)).status == 200
    assert taken > 5


async def test_a_damaged_body_gets_no_500(rig, case):
    image = {"type": "image_url", "image_url": {"url": "https://media.example/a.png"}}
    turns = [{"role": "user", "content": [{"type": "text", "text": "a"}, image]}]
    body = {"model": "existing", "prompt": [[1], [2]], "messages": turns, "input": turns, "n": 1}
    body |= {"query": "a", "documents": ["b"], "stream": True, "max_tokens": 5, "temperature": 0}
    body |= {"stream_options": {"include_usage": True}, "tools": [{}], "vllm_xargs": {"a": 1}}
    for draw in draws(300):
        data = json.dumps(mutated(body, draw), default=str).encode()
        data = draw.choice([data, data, garbled(data, draw)])
        with case((route := draw.choice(list(Route)), data)):
            got = await asyncio.wait_for(rig.request("POST", route, data=data), PATIENCE)
            assert_no_fault(got.status, got.data)
    assert await rig.at_rest()
