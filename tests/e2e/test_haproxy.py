"""`serve run` behind HAProxy, as in configs/shared.yaml."""

import pytest
import yaml

from tests.e2e.harness import ServeRun, example, run, wait_for
from tests.e2e.stopping import ONE_PLACE, OpenRequests
from tests.e2e.test_serve_run import hold


@pytest.mark.long
def test_a_waiting_clients_departure_is_noticed_and_a_deploy_costs_no_request():
    document = example("shared.yaml")
    args = document["applications"][0]["args"]
    args["models"][0]["flowControl"] = ONE_PLACE
    with ServeRun(document) as served:
        served.wait_until_ready()
        app = served.app
        assert app.status()["dataPath"] == "haproxy"
        assert app.chat(headers={"x-request-id": "mine"}).headers.get_all("x-request-id") == [
            "mine"
        ]
        with OpenRequests(app, "chat") as busy:
            leaving = hold(app, "chat")  # its body comes late, which is when HAProxy would splice
            app.until(lambda model: model["queued"] == 2)
            leaving.close()
            app.until(lambda model: model["queued"] == 1)

            router = app.status()["gateways"]["routerPid"]
            args["objectives"] = [{"name": "added"}]
            served.file.write_text(yaml.safe_dump(document))
            assert (
                run("serve", "deploy", served.file, "--address", served.dashboard).returncode == 0
            )
            wait_for(lambda: app.status()["gateways"]["routerPid"] != router)
            busy.assert_stream_goes_on()
            busy.assert_queued_is_answered_once_the_stream_leaves()
