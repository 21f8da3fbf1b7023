"""`sluice history`, `config` and `rollback`, through a real Router to a real Fleet."""

import asyncio
import contextlib

import pytest
import yaml

from router.config.admin_token import TOKEN_VARIABLE
from tests.router.rig import ADMIN, Rig
from tests.serving.cli.commands import sluice
from tests.serving.fleet.local import LocalFleet

pytestmark = pytest.mark.slow


class Managed(Rig):
    def offer(self, backends, settings):
        """Do nothing, as the table is the real Fleet's."""

    async def sluice(self, *argv):
        return await asyncio.to_thread(sluice, *argv, "--url", self.url)


async def test_a_change_is_listed_rolled_back_and_not_made_again_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, ADMIN["authorization"].removeprefix("Bearer "))
    model = {"name": "chat", "endpoints": ["http://127.0.0.1:9"], "apiKey": "s3cret"}
    args = {"models": [model], "stateDir": str(tmp_path)}
    edited = args | {"maxBodyDepth": 9}
    file = tmp_path / "a & b\n.yaml"
    file.write_text(
        yaml.dump({"applications": [{"import_path": "serving.app:build", "args": edited}]})
    )

    async with contextlib.AsyncExitStack() as stack:
        app = Managed(stack)
        app.fleet = LocalFleet(args)
        stack.push_async_callback(app.fleet.close)
        await app.fleet.start()
        await app.start()

        assert (await app.sluice("apply", file)).exit_code == 0
        shown = yaml.safe_load((await app.sluice("config")).stdout)
        assert shown == edited | {"models": [model | {"apiKey": "<hidden>"}]}

        for options in ["--dry-run"], []:
            assert "9 -> 128" in (await app.sluice("rollback", "--to", 1, *options)).stdout
        refused = await app.sluice("apply", file)
        assert refused.exit_code == 1 and "(undoes entry 3, rollback --to 1)" in refused.stderr
        assert (await app.sluice("apply", file, "--force")).exit_code == 0

        heading, change = (await app.sluice("history", "--last", 1)).stdout.splitlines()
        assert heading.startswith("4 ") and heading.endswith("a & b\\n.yaml")
        assert change.strip() == "maxBodyDepth: 128 -> 9"
        assert "--to 2" in (await app.sluice("rollback", 2)).stderr
