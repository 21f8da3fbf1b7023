"""Interactive traffic that overflows a small queue."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.harness import wait_for

PLACES, QUEUE, CLIENTS = 4, 2, 12
GATE = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": PLACES}}
SMALL_QUEUE = {"saturationController": GATE, "maxRequests": QUEUE}


class Flood:
    """Sends bursts of more requests than can run or wait, and lets batch work run between them."""

    def __init__(self, app):
        self.statuses = Counter()
        self.most_queued = 0
        self.over = threading.Event()
        self._app = app

    def run(self):
        with ThreadPoolExecutor(CLIENTS) as clients:
            while not self.over.is_set():
                self.statuses.update(clients.map(self._ask, range(CLIENTS)))
                self._let_batch_work_move()

    def _ask(self, _):
        return self._app.chat(headers={"x-sluice-objective": "interactive"}, max_tokens=32).status

    def _let_batch_work_move(self):
        queued = self._app.model()["queued"]
        self.most_queued = max(self.most_queued, queued)
        wait_for(lambda: self._app.model()["queued"] <= max(queued - 2 * PLACES, 0))
