"""Damaged traces and ledgers give a plain error or possible requests, and never a crash."""

import contextlib
import json

import pytest

from serving.simulation import SimulationError, read_trace
from serving.simulation.workload import MAX_SPAN
from tests.fuzz.budget import draws
from tests.fuzz.mutations import garbled, mutated
from tests.router.usage.ledgers import row, saved

ROWS = [
    {"timestamp": 1500 * n, "input_length": 600, "output_length": 5, "hash_ids": [0, n]}
    | {"tenant": "a", "ttft_ms": 250.5, "max_tokens": 9, "streamed": False}
    for n in range(2)
]
TABLES = [
    b'arrival_s,input_tokens,output_tokens,tenant,ttft_ms\n0,"1,200",30,a,250\n1.5,4e1,5,b,\n',
    b"Arrival (ms);Input Tokens;Output Tokens;hash_ids\r\n0,5;1 200;30;[1, 2]\r\n15;40;5;\r\n",
    b"arrival,input_tokens,output_tokens\n2023-11-16T10:00:00.25Z,9,1\n2023-11-16 11:01+01:00,9,1",
    b"TIMESTAMP,ContextTokens,GeneratedTokens\n11/16/2023 11:59:59 PM,9,1\n11/17/2023 12:00 AM,9,1",
]


def lines(rows):
    return "\n".join(json.dumps(row, default=str) for row in rows).encode()


@pytest.mark.parametrize("clean", [*TABLES, lines(ROWS), None], ids=range(6))
def test_a_damaged_trace_is_refused_or_gives_possible_requests(clean, case, tmp_path):
    file = tmp_path / "trace"
    for draw in draws(200):
        file.write_bytes(data := garbled(clean, draw) if clean else lines(mutated(ROWS, draw)))
        with case(data), contextlib.suppress(SimulationError):
            for request in read_trace(file):
                assert 0 <= request.arrival <= MAX_SPAN
                assert 0 < request.input_tokens < 2**63 and 0 < request.output_tokens < 2**63
                assert request.ttft is None or request.ttft > 0


def test_a_damaged_ledger_is_refused_or_read(case, tmp_path):
    rows = [row("marked", ended=1.7e9 + n, duration=0.5, max_tokens=9) for n in range(3)]
    clean, file = saved(tmp_path / "usage.db", rows).read_bytes(), tmp_path / "damaged.db"
    for draw in draws(200):
        data = bytearray(clean)
        at = draw.choice([draw.randrange(len(data)), data.find(b"marked") + draw.randint(-40, 40)])
        data[at] = draw.choice([0, 1, 7, 12, 13, draw.randrange(256)])
        file.write_bytes(data)
        with case((at, data[at])), contextlib.suppress(SimulationError):
            assert all(each.arrival >= 0 for each in read_trace(file))
