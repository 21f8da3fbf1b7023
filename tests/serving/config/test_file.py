"""Reading a config file: its YAML, Serve's own keys, and the values that `args` may hold."""

from pathlib import Path

import pytest
import yaml
from ray.runtime_env import RuntimeEnv
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from router.config.bounds import CONFIG_VARIABLE
from serving.config.file import (
    APP_KEYS,
    HTTP_KEYS,
    TOP_KEYS,
    ConfigError,
    parse_args,
    parse_documents,
    read_app,
    read_documents,
)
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
def test_every_example_is_valid_for_serve_and_sluice_and_so_is_its_effective_form(path):
    for app in ServeDeploySchema.model_validate(yaml.safe_load(path.read_text())).applications:
        shown = effective(read_app(path, app.name).config)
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
        (APP.replace("org/m", "m, roles: [{env: {V: 3.10}}]"), "line 9: YAML would alter a value"),
        (APP.replace("org/m", "m, roles: [{command: [x, off]}]"), "would alter a value"),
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


def test_documents_anchors_crlf_and_a_bom_read_as_the_clean_file():
    text = "\ufeff---\r\na: &x {b: 1}\r\nc: {<<: *x}\r\n---\r\n# nothing\r\n---\r\nd: 2\r\n...\r\n"
    assert parse_documents(text.encode(), "f") == [{"a": {"b": 1}, "c": {"b": 1}}, {"d": 2}]


def test_a_key_that_overrides_a_merge_is_no_duplicate_however_deep_its_anchor():
    text = b"a: [[&x {k: 1}, &y {<<: *x, k: 2}]]\nb: {<<: *y}\n"
    assert parse_documents(text, "f") == [{"a": [[{"k": 1}, {"k": 2}]], "b": {"k": 2}}]


@pytest.mark.parametrize("value", ["!!bool maybe", "!!int ''"])
def test_a_value_that_does_not_fit_its_tag_is_refused(value):
    with pytest.raises(ConfigError, match="does not fit its !! tag"):
        parse_documents(f"a: {value}".encode(), "f")


@pytest.mark.parametrize("text", ["command: [--password, 0123456]", "a: *p123456", "a: !p123456 x"])
def test_an_error_does_not_show_a_value_that_may_be_a_secret(text):
    with pytest.raises(ConfigError, match=r"line 1: .*put it in quotes") as raised:
        parse_documents(text.encode(), "f")
    assert "123456" not in str(raised.value)


def test_a_file_of_too_many_literals_is_refused_before_any_is_loaded(monkeypatch):
    monkeypatch.setenv(CONFIG_VARIABLE, "1.6k")
    with pytest.raises(ConfigError, match="has over 100 values"):  # a load fails at the duplicate
        parse_documents(b"- {a: 1, a: 2}\n" + b"- 1\n" * 100, "f")


def test_only_so_many_errors_are_listed():
    with pytest.raises(ConfigError) as raised:
        parse_args({f"key{number}": 1 for number in range(1000)})
    assert raised.value.problems[200:] == ("only the first 200 errors are listed",)


def test_a_quoted_number_is_taken_wherever_a_number_is_and_text_stays_text():
    def args(number):
        role = {"replicas": number(2), "resources": {"gpus": number(0.5)}, "env": {"A": "007"}}
        model = {"name": "007", "model": "1.10", "replicas": number(2), "roles": [role]}
        model["gangPolicy"] = {"minRoleReplicas": {"server": number(1)}}
        model["rolloutStrategy"] = {"rollingUpdateConfiguration": {"maxSurge": number(1)}}
        return {
            "models": [model],
            "tenants": [{"name": "12", "weight": number(2.5)}],
            "objectives": [{"name": "low", "priority": number(-10)}],
        }

    config = parse_args(args(str))
    assert config == parse_args(args(lambda number: number))
    (model,) = config.models
    assert (model.name, model.model, model.roles[0].env) == ("007", "1.10", {"A": "007"})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"replicas": "2.5"}, "replicas: should be a valid integer"),
        ({"replicas": "-1"}, "replicas: should be greater"),
        ({"replicas": True}, "replicas: should be a valid integer"),
        ({"autoscaling": {"minReplicas": "3", "maxReplicas": "2"}}, "maxReplicas"),
        (
            {"gangPolicy": {"minRoleReplicas": {"server": "3"}}, "roles": [{"replicas": "2"}]},
            "gang",
        ),
    ],
)
def test_a_quoted_number_is_held_to_the_same_rules(keys, words):
    with pytest.raises(ConfigError, match=words):
        parse_args({"models": [{"name": "chat", "model": "m", **keys}]})


def test_a_duplicate_key_names_its_line_in_the_file():
    with pytest.raises(ConfigError, match="f: line 4: the key 'b' is given twice"):
        parse_documents(b"a: 1\n---\nb: 1\nb: 2\n", "f")


@pytest.mark.parametrize(
    ("fits", "does_not", "problem"),
    [
        ("a: &a " + "x" * 500 + "\nb: [*a, *a", ", *a", "is over 1,600 bytes"),
        ("a: &a {" + "x" * 500 + ": 1}\nb: [<<: *a, <<: *a", ", <<: *a", "is over 1,600 bytes"),
        ("a: &a [1, 2]\nb: [" + "*a, " * 31, "1", "has over 100 values"),
        ("[1]\n---\n" * 49 + "[1", ", 1", "has over 100 values"),
        ("[" * 64, "[]", "is nested over 64 deep"),
        ("[&a [[], &b []], " + "[" * 61 + "*a, [*b]", ", [*a]", "is nested over 64 deep"),
        ("&a [1", ", *a", "is nested over 64 deep"),
    ],
)
def test_the_limits_count_aliases_as_written_out(monkeypatch, fits, does_not, problem):
    monkeypatch.setenv(CONFIG_VARIABLE, "1.6k")
    end = "]" * (fits.count("[") - fits.count("]"))
    assert parse_documents(f"{fits}{end}".encode(), "f")
    with pytest.raises(ConfigError, match=f"with its aliases written out, it {problem}"):
        parse_documents(f"{fits}{does_not}{end}".encode(), "f")


def test_a_file_past_the_limit_is_not_parsed_until_the_limit_is_raised(tmp_path, monkeypatch):
    (file := tmp_path / "big.yaml").write_bytes(b"#" * 1001)
    for limit, problem in [("1k", "is over 1,000 bytes"), ("lots", "is not a whole quantity")]:
        monkeypatch.setenv(CONFIG_VARIABLE, limit)
        with pytest.raises(ConfigError, match=problem) as raised:
            read_documents(file)
        assert CONFIG_VARIABLE in str(raised.value)
    for limit in ("1001", "none"):
        monkeypatch.setenv(CONFIG_VARIABLE, limit)
        assert read_documents(file) == []


@pytest.mark.parametrize(
    "written", [".nan", "-.inf", "9" * 400, '"\\ud800"', "!!binary aGk=", "!!set {a}"], ids=range(6)
)
@pytest.mark.parametrize("where", ["{flag: %s}", "{flag: [%s]}"])
def test_a_value_that_could_not_be_kept_as_json_is_refused_with_its_path(where, written):
    role = {"engineArgs": yaml.safe_load(where % written)}
    with pytest.raises(ConfigError, match=r"^models\[0\]\.roles\[0\]\.engineArgs\.flag"):
        parse_args({"models": [{"name": "chat", "model": "m", "roles": [role]}]})


def test_a_name_with_a_separate_accent_is_refused_as_no_client_would_match_it():
    with pytest.raises(ConfigError, match=r"^models\[0\]\.name: has an accent"):
        parse_args({"models": [{"name": "cafe\u0301", "model": "m"}]})
