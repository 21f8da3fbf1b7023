import pytest

from serving.replica.actor import ReplicaActor


@pytest.fixture
async def start():
    actors = []

    async def start(command, entry=True, adapters=None, host="127.0.0.1", **launch):
        actors.append(actor := ReplicaActor())
        await actor.set_adapters(adapters or {})
        await actor.start({"command": command, **launch}, host, await actor.claim_ports(), entry)
        return actor

    yield start
    for actor in actors:
        await actor.stop()
