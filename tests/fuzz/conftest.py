import contextlib
import traceback
from types import SimpleNamespace

import pytest

from policies import registry


@pytest.fixture(autouse=True)
def no_plugin_is_imported(monkeypatch):
    """A fuzzed config may name any module."""

    def refuse(path):
        raise ImportError(path)

    monkeypatch.setattr(registry, "pkgutil", SimpleNamespace(resolve_name=refuse))


@pytest.fixture
def case():
    """`with case(given):` goes on after a failure, so one run shows every place that fails."""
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
