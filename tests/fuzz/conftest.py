"""Fixtures for all the fuzz tests."""

import contextlib
import pkgutil
import traceback

import pytest


@pytest.fixture(autouse=True)
def no_plugin_is_imported(monkeypatch):
    """Make every `module:Class` fail to load, since a fuzzed config may name any module."""

    def refuse(path):
        raise ImportError(path)

    monkeypatch.setattr(pkgutil, "resolve_name", refuse)


@pytest.fixture
def case():
    """Give a context manager, `with case(given):`, that notes a failure and lets the test go on.

    The test fails at its end, so that one run shows every place that raised, each with an input.
    """
    failures = {}

    @contextlib.contextmanager
    def trying(given):
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            *_, last = (each for each in frames if "site-packages" not in each.filename)
            place = f"{type(error).__name__} at {last.filename}:{last.lineno}"
            failures.setdefault(place, f"{place}: {error!s:.300}\n    given {given!a}")

    yield trying
    if failures:
        pytest.fail("\n".join(failures.values()), pytrace=False)
