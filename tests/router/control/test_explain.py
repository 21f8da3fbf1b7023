from tests.router.rig import ADMIN, until
from tests.router.scripted import hang


async def test_a_new_router_explains_what_it_has_taken_over(rig):
    await rig.start(engine := await rig.scripted(hang))
    await rig.begin(headers={"x-request-id": "r"})
    await until(lambda: engine.requests)
    await rig.router.close()
    await rig.start_router()
    await until(lambda: rig.router.gateways.load_known)
    (found,) = (await rig.get("/admin/requests/r", ADMIN)).json["requests"]
    assert found["outcome"] == "running"
    assert found["attempts"] == [{"after": "restart", "waitedOn": {}, "replica": "e0"}]
