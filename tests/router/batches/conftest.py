import pytest

from tests.router.batches.app import App


@pytest.fixture
def app(rig, tmp_path):
    return App(rig, tmp_path)
