import pytest

from tests.router.rig import ADMIN, backend, model

pytestmark = pytest.mark.parametrize("gateways", [0, 1], ids=["alone", "gateway"])


async def test_health_and_readiness(rig):
    one, two = await rig.scripted(), await rig.scripted()
    await rig.start(one, chat=model(), **{"org/two": model()})
    paths = ["/health", "/ready/chat", "/ready/org/two", "/ready", "/ready/three"]
    assert [(await rig.get(path)).status for path in paths] == [200, 200, 503, 503, 404]
    await rig.publish(one, backend(two, "org/two"))
    assert [(await rig.get(path)).status for path in paths] == [200, 200, 200, 200, 404]


async def test_every_kind_of_route_works_under_a_prefix(rig):
    # Uvicorn puts the prefix in front of each path, which is how Serve hands requests over.
    await rig.start(await rig.scripted(), root_path="/llm")
    assert (await rig.complete()).status == 200
    paths = ["/v1/models", "/metrics", "/admin/status", "/v1/completions"]
    assert [(await rig.get(path, ADMIN)).status for path in paths] == [200, 200, 200, 405]
