"""`sluice import` on damaged manifests, and its reader of scripts against `shlex`."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.config.file import ConfigError, parse_args
from serving.importing.shell import commands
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


def imports(given, choices):
    """Return whether these documents are accepted. If so, the config that results must load."""
    try:
        # The documents are passed as they are, since PyYAML is slow.
        document, notes = translate(["given.yaml"], choices, read=lambda _: given)
    except ConfigError:
        return False
    parse_args(json.loads(json.dumps(document, allow_nan=False))["applications"][0]["args"])
    return bool("\n".join(map(str, notes)))


@pytest.mark.parametrize("name", CHOICES)
def test_mutated_manifests_are_imported_or_refused(name, case):
    clean = documents(name)
    assert imports(clean, CHOICES[name])
    for draw in draws(200):
        with case(given := mutated(clean, draw)):
            imports(given, CHOICES[name])


def test_garbled_scripts_are_imported_or_refused(case):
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
