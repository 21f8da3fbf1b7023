"""examples/ray_data_batch.py, while interactive traffic overflows a small queue."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from serving.simulated import text
from tests.e2e.harness import ServeRun, example, run, wait_for

ROWS, MAX_TOKENS = 48, 16
PLACES, QUEUE, CLIENTS = 4, 2, 12
GATE = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": PLACES}}
MODEL = {
    "name": "chat",
    "roles": [{"engine": "simulated"}],
    "flowControl": {"saturationController": GATE, "maxRequests": QUEUE},
}


class Flood:
    """Bursts of more requests than can run or wait. Batch work moves between them."""

    def __init__(self, app):
        self.statuses, self.most_queued = Counter(), 0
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


def expected(question):
    words = text.continuation(f"user:{question}\nassistant:".encode())
    return "".join(next(words) for _ in range(MAX_TOKENS))


def test_every_row_gets_its_answer_during_an_interactive_flood(home):
    questions = [f"What comes after {number}?" for number in range(ROWS)]
    source, answers = home / "questions.jsonl", home / "answers"
    source.write_text("".join(json.dumps({"question": each}) + "\n" for each in questions))
    document = example("app.yaml")
    document["applications"][0]["args"]["models"] = [MODEL]

    with ServeRun(document) as served, ThreadPoolExecutor() as background:
        served.wait_until_ready()
        flood = Flood(served.app)
        flooding = background.submit(flood.run)
        try:
            options = "--address", served.ray_address, "--max-tokens", MAX_TOKENS
            job = run("python", "examples/ray_data_batch.py", source, answers, *options)
        finally:
            flood.over.set()
        flooding.result()
        metrics = served.app.request("GET", "/metrics").text

    assert job.returncode == 0, job.stdout + job.stderr
    rows = [json.loads(line) for f in answers.iterdir() for line in f.read_text().splitlines()]
    assert len(rows) == ROWS
    assert {row["question"]: row["answer"] for row in rows} == {q: expected(q) for q in questions}
    assert flood.statuses.keys() == {200, 429}
    assert flood.most_queued > QUEUE
    assert "sluice_pauses_total{" in metrics
