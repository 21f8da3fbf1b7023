"""Reading shell scripts: quoting as the standard library writes it, and arbitrary text."""

import contextlib
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serving.importing.shell import commands

quick = settings(max_examples=300, derandomize=True, deadline=None)
AWKWARD = st.text(st.sampled_from("ab1 \n\\'\"$(){}`;&|<>#=:-*"), max_size=30)


@pytest.mark.slow
@quick
@given(st.lists(AWKWARD, max_size=4))
def test_quoted_words_come_back_as_they_were(words):
    [command] = commands(shlex.join(["run", *words]), {})
    assert command.words == ["run", *words]


@quick
@given(AWKWARD)
def test_any_text_gives_words_or_a_clear_error(script):
    with contextlib.suppress(ValueError):
        assert all(
            isinstance(w, str) for each in commands(script, {"a": "x y"}) for w in each.words
        )


@pytest.mark.timeout(60)
def test_braces_that_are_never_closed_are_refused_at_once():
    with pytest.raises(ValueError, match="a brace on line 1"):
        list(commands("run " + "${a:-" * 10**6, {}))
