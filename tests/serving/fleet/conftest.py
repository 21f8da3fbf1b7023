import pytest

from tests.serving.fleet.fakes import App


@pytest.fixture
def app(tmp_path):
    return App(tmp_path)
