import pytest

from serving.replica.actor import ReplicaActor


@pytest.fixture
def copies(monkeypatch, tmp_path):
    """The folder that holds this test's copies of adapters."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/sluice/adapters"


@pytest.fixture
async def start():
    """A function that starts a command under a replica actor, which is stopped after the test."""
    actors = []

    async def start(command, entry=True, adapters=None, host="127.0.0.1", actor=None, **launch):
        actor = actor or ReplicaActor()
        actors.append(actor)
        await actor.set_adapters(adapters or {})
        await actor.start({"command": command, **launch}, host, await actor.claim_ports(), entry)
        return actor

    yield start
    for actor in actors:
        await actor.stop()
