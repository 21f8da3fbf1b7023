import pytest

from router.config.routing import Retention
from router.usage.ledger import UsageLedger


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state #1?" / "usage.db"


@pytest.fixture
def open_ledger(path):
    """Open ledgers on `path`. Their threads are not started, so a test says when they write."""
    opened = []

    def open_ledger(listed=("search",), retention=None, tariffs=None, **options):
        ledger = UsageLedger(path, lock_wait=0.01, **options)
        ledger.configure(Retention.model_validate(retention or {}), listed, tariffs)
        opened.append(ledger)
        return ledger

    yield open_ledger
    for ledger in opened:
        ledger.close()
