from pathlib import Path

import pytest
import yaml
from ray.runtime_env import RuntimeEnv
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from serving.config.file import APP_KEYS, HTTP_KEYS, TOP_KEYS, ConfigError, parse_args, read_app
from serving.config.role import RUNTIME_ENV_KEYS
from serving.config.show import effective

EXAMPLES = sorted((Path(__file__).parents[3] / "configs").glob("*.yaml"))
APP = """\
http_options: {host: 0.0.0.0, port: 9000}
applications:
  - {name: other, import_path: "other:app"}
  - name: llm
    route_prefix: /llm
    import_path: serving.app:build
    args:
      models:
        - &first {name: chat, model: org/m}
        - {<<: *first, name: café}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "app.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return read_app(tmp_path / "app.yaml")

    return read


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_every_example_suits_serve_and_sluice_and_so_does_its_effective_form(path):
    ServeDeploySchema.model_validate(yaml.safe_load(path.read_text()))
    shown = effective(read_app(path).config)
    assert effective(parse_args(shown)) == shown


def test_we_know_the_same_keys_as_serve():
    assert set(TOP_KEYS) == set(ServeDeploySchema.model_fields)
    assert set(APP_KEYS) == set(ServeApplicationSchema.model_fields)
    assert set(RUNTIME_ENV_KEYS) <= RuntimeEnv.known_fields
    assert set(HTTP_KEYS) == set(HTTPOptionsSchema.model_fields)


def test_finds_the_app_among_others_with_its_address(read):
    app = read(APP)
    assert (app.name, app.url) == ("llm", "http://127.0.0.1:9000/llm")
    assert [model.name for model in app.config.models] == ["chat", "café"]


@pytest.mark.parametrize(
    "saved",
    [APP.replace("\n", "\r\n"), APP.encode("utf-8-sig"), APP.encode("utf-16"), f"---\n{APP}\n\n"],
)
def test_reads_a_file_however_it_was_saved(read, saved):
    assert read(saved) == read(APP)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "applications: is required"),
        ("models: []", "applications: is required"),
        ("applications: [{import_path: 'other:app'}]", "none has import_path"),
        (APP.replace("http_options", "http_option"), "did you mean 'http_options'"),
        (APP.replace("    args:", "    arg:"), "did you mean 'args'"),
        (APP + "      models: []\n", "line 11: the key 'models' is given twice"),
        (APP.replace("      models:", "\tmodels:"), "line 8"),
        (APP.replace("name: llm", "name:\N{NO-BREAK SPACE}llm"), "line 4: has a no-break space"),
        (APP.replace("org/m", "m, roles: [{env: {V: 3.10}}]"), "line 9: YAML reads 3.10 as 3.1"),
        (APP.replace("org/m", "m, roles: [{command: [x, off]}]"), "reads off as false"),
        (APP + "    deployments: [{name: Router, num_replicas: 2}]", "one Router"),
        (APP.replace("9000", "http"), "port: should be a number"),
        (APP.replace(": /llm", ": llm"), "should start with /"),
        (APP.encode("latin-1"), "not valid YAML"),
        ("[" * 5000, "is nested over 64 deep"),
    ],
)
def test_a_bad_file_names_its_cause(read, content, words):
    with pytest.raises(ConfigError, match=words):
        read(content)
