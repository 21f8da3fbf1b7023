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
    claims = 0

    async def claim(self):
        self.claims += 1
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

    def args(self, *keys, **settings):
        """Return a config in which the tenant has these keys."""
        return {
            "models": [{"name": "chat", "endpoints": ["http://engine.invalid"]}],
            "tenants": [{"name": "t", "keys": list(keys)}],
            "stateDir": self._state_dir,
            **settings,
        }

    async def start(self, deploy, *keys, host="127.0.0.1", **settings):
        self.fleet = reconciler_without_ray("llm", host, self.keeper)
        self.admin = Admin(self.fleet)
        await self.fleet.start(deploy, self.args(*keys, **settings))
        self.fleet.close()  # no engine is launched, so its passes have nothing to do

    async def apply(self, *keys, dry_run=False, restore=(), **settings):
        return await self.admin.put_config(self.args(*keys, **settings), None, dry_run, restore)

    async def live_args(self):
        return (await self.admin.get_config()).body

    async def warnings(self):
        return "\n".join((await self.admin.status()).body["warnings"])

    @property
    def working(self):
        """The keys that the routers are told to accept."""
        return set(self.fleet.publisher.table.config.access.owners)
