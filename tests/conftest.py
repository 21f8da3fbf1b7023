import importlib.util
import os

import pytest

pytest_plugins = ["tests.engines"]

# Ray reads these as it is imported.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # nodes take the loopback address
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    RAY_worker_niceness="0",  # or the tests' own clients would starve the actors of CPU
    VLLM_NO_USAGE_STATS="1",
    no_proxy="127.0.0.1,127.0.0.2,localhost",
)
for name in (
    *("RAY_ADDRESS", "SLUICE_URL"),
    *("SLUICE_ADMIN_TOKEN", "SLUICE_READ_TOKEN", "SLUICE_API_KEY"),
):
    os.environ.pop(name, None)
# Or each of some hundred workers and engines would compile the project anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Under xdist, one worker runs every Ray cluster in turn, and one starts the shared vLLM."""
    for item in items:
        if item.path.is_relative_to(config.rootpath / "tests/e2e"):
            item.add_marker(pytest.mark.xdist_group("ray"))
        elif item.get_closest_marker("vllm"):
            item.add_marker(pytest.mark.xdist_group("vllm"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed")
