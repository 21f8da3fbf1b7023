import pytest

from tests.e2e.fleet.cluster import GpuCluster


@pytest.fixture(scope="module")
def cluster(home):
    with GpuCluster() as cluster:
        yield cluster
