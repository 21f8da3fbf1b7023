from pathlib import Path

import pytest

PUBLIC_TRACES = Path(__file__).parents[4] / "shared" / "traces"


@pytest.fixture
def public_traces():
    if not PUBLIC_TRACES.is_dir():
        pytest.skip("the public traces are not in ../shared/traces")
    return PUBLIC_TRACES
