"""What Serve's stopping of a replica asks of the fleet."""

from types import SimpleNamespace

import pytest

from serving.config.file import ConfigError, parse_args
from serving.fleet.deployment import FleetDeployment
from serving.fleet.reconciler import Reconciler
from serving.keyring import Keyring
from tests.serving.fleet.test_keys import app as app


async def test_it_can_be_stopped_at_any_point_of_its_start(app):
    deployment = SimpleNamespace()
    await FleetDeployment.__del__(deployment)
    deployment._reconciler = Reconciler("llm", Keyring("llm", "127.0.0.1"))
    await FleetDeployment.__del__(deployment)
    deployment._reconciler._followers.close.assert_called_once()


async def test_shutdown_timeout_changes_only_by_a_deploy_and_has_an_end(app):
    await app.start("first")
    reply = await app.admin.put_config(app.args() | {"shutdownTimeout": "1m"}, None, False)
    assert reply.status == 422
    assert reply.body["error"]["problems"][0].startswith("shutdownTimeout: cannot be changed live")
    with pytest.raises(ConfigError, match=r"shutdownTimeout.*should be a duration"):
        parse_args(app.args() | {"shutdownTimeout": "none"})
