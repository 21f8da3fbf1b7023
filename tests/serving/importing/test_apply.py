import yaml
from typer.testing import CliRunner

from serving.cli.client import AdminClient
from serving.cli.main import app
from tests.serving.importing.importer import resource


def test_objectives_are_merged_into_the_config_that_was_read(tmp_path, monkeypatch):
    live = {"models": [], "objectives": [{"name": "a", "priority": 1, "ttft": "1s"}, {"name": "b"}]}
    sent = []

    def exchange(self, method, path, body=None, if_match="*"):
        sent.append((method, body, if_match))
        return (
            live if method == "GET" else {"changes": [], "restarts": [], "unplaceable": []}
        ), "v1"

    monkeypatch.setattr(AdminClient, "exchange", exchange)
    documents = [resource("InferenceObjective", name, priority=7) for name in "ac"]
    (file := tmp_path / "objectives.yaml").write_text(yaml.safe_dump_all(documents))
    assert CliRunner().invoke(app, ["apply", str(file)]).exit_code == 0
    objectives = [
        {"name": "a", "priority": 7, "ttft": "1s"},
        {"name": "b"},
        {"name": "c", "priority": 7},
    ]
    assert sent[1] == ("PUT", live | {"objectives": objectives}, "v1")
