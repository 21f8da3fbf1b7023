import pytest


@pytest.fixture
def gateways():
    return 2
