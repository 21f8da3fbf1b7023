"""A reconciler that needs no Ray: it has no nodes, and its keeper only saves the state."""

from unittest.mock import Mock

import msgspec

from router.config.keys import record_path
from serving.fleet.operations import Admin
from serving.fleet.reconciler import Reconciler
from serving.fleet.state import FleetState
from serving.keyring import Keyring


class FakeKeeper:
    """Stands in for `KeeperClient`. It saves the state, and creates nothing."""

    saved = b""

    async def claim(self):
        return FleetState.decode(self.saved) if self.saved else None

    async def commit(self, state, asks):
        self.saved = msgspec.json.encode(state)

    def actor(self, process):
        return None


def reconciler_without_ray(app, host="127.0.0.1", keeper=None, watcher=None):
    return Reconciler(
        app,
        Keyring(app, host),
        keeper=keeper or FakeKeeper(),
        new_watcher=lambda *_: watcher or Mock(),
        read_nodes=dict,
    )


class App:
    """An app with one tenant, which can be deployed again over the same keeper and folder."""

    def __init__(self, state_dir):
        self.keeper = FakeKeeper()
        self.record = record_path(state_dir, "llm")
        self._state_dir = str(state_dir)

    def args(self, *keys):
        """Return a config in which the tenant has these keys."""
        return {
            "models": [{"name": "chat", "endpoints": ["http://engine.invalid"]}],
            "tenants": [{"name": "t", "keys": list(keys)}],
            "stateDir": self._state_dir,
        }

    async def start(self, deploy, *keys):
        self.fleet = reconciler_without_ray("llm", "0.0.0.0", self.keeper)
        self.admin = Admin(self.fleet)
        await self.fleet.start(deploy, self.args(*keys))
        self.fleet.close()  # no engine is launched, so its passes have nothing to do

    async def apply(self, *keys, dry_run=False):
        return await self.admin.put_config(self.args(*keys), None, dry_run)

    @property
    def working(self):
        """The keys that the routers are told to accept."""
        return set(self.fleet.publisher.table.config.access.owners)
