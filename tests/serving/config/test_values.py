import pytest
import yaml

from serving.config.file import ConfigError, parse_args


@pytest.mark.parametrize(
    "written", [".nan", "-.inf", "9" * 400, '"\\ud800"', "!!binary aGk=", "!!set {a}"], ids=range(6)
)
@pytest.mark.parametrize("where", ["{flag: %s}", "{flag: [%s]}"])
def test_a_value_that_could_not_be_kept_as_json_is_refused_with_its_path(where, written):
    role = {"engineArgs": yaml.safe_load(where % written)}
    with pytest.raises(ConfigError, match=r"^models\[0\]\.roles\[0\]\.engineArgs\.flag"):
        parse_args({"models": [{"name": "chat", "model": "m", "roles": [role]}]})


def test_a_name_that_no_client_would_match_is_refused():
    with pytest.raises(ConfigError, match=r"^models\[0\]\.name: has an accent"):
        parse_args({"models": [{"name": "cafe\u0301", "model": "m"}]})
