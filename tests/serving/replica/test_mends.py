"""The patch to an engine's core. `plugins/test_builtin.py` tries the one to vLLM's API."""

import subprocess
import sys

import pytest

# vLLM's own executor, whose two workers are replaced by queues of their replies.
TWO_WORKERS = """
import collections, types
from serving.replica.mends import hear_every_worker
from vllm.v1.executor.multiproc_executor import MultiprocExecutor, WorkerProc, cloudpickle

class Worker:
    def __init__(self):
        self.replies = collections.deque()
    def add_lora(self, request):
        if request.lora_int_id == 1:
            raise ValueError("rank too high")
        return True
    def dequeue(self, timeout):
        return self.replies.popleft()

def broadcast(call):
    method, args, *_ = call
    run = getattr(Worker, method) if isinstance(method, str) else cloudpickle.loads(method)
    for worker in executor.response_mqs:
        try:
            worker.replies.append((WorkerProc.ResponseStatus.SUCCESS, run(worker, *args)))
        except ValueError as error:
            worker.replies.append((WorkerProc.ResponseStatus.FAILURE, str(error)))

executor = object.__new__(MultiprocExecutor)
executor.is_failed, executor.futures_queue = False, collections.deque()
executor.response_mqs = [Worker(), Worker()]
executor.rpc_broadcast_mq = types.SimpleNamespace(enqueue=broadcast)
hear_every_worker()
for number in (1, 2):
    try:
        print(executor.add_lora(types.SimpleNamespace(lora_int_id=number)))
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.vllm
@pytest.mark.long
def test_a_bad_adapter_does_not_fail_the_next_one_on_an_engine_with_two_workers():
    done = subprocess.run([sys.executable, "-c", TWO_WORKERS], capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["rank too high", "True"], done.stderr
