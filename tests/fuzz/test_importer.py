"""`sluice import` on damaged manifests, and its reader of scripts against `shlex`."""

import functools
import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.config.file import ConfigError, parse_args
from serving.importing.shell import commands
from serving.importing.source import Manifests
from serving.importing.translate import Choices, translate
from tests.fuzz.budget import draws, examples
from tests.fuzz.mutations import ODD_BYTES, documents, garbled, mutated

SHELL = (
    *ODD_BYTES,
    *(b"$", b"$(", b"${", b"`", b")", b"&&", b" -", b" --", b"=", b" fi ", b" export ", b" sh -c "),
    *(
        b" '' ",
        b" --model ",
        b" --lora-modules ",
        b" vllm serve ",
        b" . /scripts/run.sh ",
        b"$SIZE",
    ),
)
CHOICES = {"kthena.yaml": Choices(), "epp.yaml": Choices("base", ["http://127.0.0.1:9"])}


@pytest.fixture
def imports(monkeypatch):
    def run(given, choices):
        """Whether it was taken. What is printed must then be a config that loads."""
        unparsed = functools.partial(Manifests, read=lambda _: given)  # PyYAML is slow
        monkeypatch.setattr("serving.importing.translate.Manifests", unparsed)
        try:
            document, notes = translate(["given.yaml"], choices)
        except ConfigError:
            return False
        parse_args(json.loads(json.dumps(document, allow_nan=False))["applications"][0]["args"])
        return bool("\n".join(map(str, notes)))

    return run


@pytest.mark.parametrize("name", CHOICES)
def test_mutated_manifests(name, imports, case):
    clean = documents(name)
    assert imports(clean, CHOICES[name])
    for draw in draws(200):
        with case(given := mutated(clean, draw)):
            imports(given, CHOICES[name])


def test_garbled_scripts(imports, case):
    given = documents("kthena.yaml")
    files = given[2]["data"]
    clean = files["run"].encode()
    for draw in draws(150):
        files["run"] = garbled(clean, draw, SHELL).decode(errors="replace")
        with case(files["run"]):
            imports(given, Choices())


@examples(300)
@given(st.text(st.sampled_from("ab= \t\\'\"-é"), max_size=20))
def test_words_are_split_as_shlex_splits_them(text):
    try:
        expected = shlex.split(script := f"run {text} end")
    except ValueError:
        with pytest.raises(ValueError, match="never closed"):
            list(commands(script, {}))
    else:
        assert [each.words for each in commands(script, {})] == [expected]
