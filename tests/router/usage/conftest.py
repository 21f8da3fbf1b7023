import pytest

from router.config.routing import Retention
from router.usage.ledger import UsageLedger


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state #1?" / "usage.db"


@pytest.fixture
def open_ledger(path):
    """With no thread, so that a test says when it is written."""
    opened = []

    def open_ledger(listed=("search",), **retention):
        opened.append(ledger := UsageLedger(path))
        ledger.configure(Retention.model_validate(retention), listed)
        return ledger

    yield open_ledger
    for ledger in opened:
        ledger._store.close()
