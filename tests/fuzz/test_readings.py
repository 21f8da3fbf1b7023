"""The metrics reader, against prometheus_client's writer and parser."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from router.engines.readings import parse_metrics
from tests.fuzz.budget import draws, examples
from tests.fuzz.mutations import garbled
from tests.router.engines.test_readings import VLLM

LABELS = st.text(st.sampled_from('a1 \n\\"{}=,#é'), max_size=12) | st.just('x} 7\nblock_size="9"')
ENGINES = st.lists(
    st.tuples(LABELS, st.integers(0, 10**5), st.floats(0, 1), st.integers(1000, 10**8)),
    min_size=1,
    max_size=3,
)


@examples(100)
@given(ENGINES, st.sampled_from([b"\n", b"\r\n", b" 1700000000000\n"]))
def test_what_prometheus_writes_is_read(engines, line_end):
    registry, names = CollectorRegistry(), ["engine", "model_name"]
    waiting = Gauge("vllm:num_requests_waiting", "", names, registry=registry)
    usage = Gauge("vllm:kv_cache_usage_perc", "", names, registry=registry)
    info = Gauge("vllm:cache_config_info", "", [*names, "kv_cache_size_tokens"], registry=registry)
    for index, (label, requests, share, capacity) in enumerate(engines):
        waiting.labels(index, label).set(requests)
        usage.labels(index, label).set(share)
        info.labels(index, label, capacity).set(1)
    reading, _ = parse_metrics(generate_latest(registry).replace(b"\n", line_end), 0)
    _, requests, shares, capacity = map(
        sum, zip(*[(0, *each[1:]) for each in engines], strict=True)
    )
    assert (reading.waiting, reading.kv_capacity) == (requests, capacity)
    assert reading.kv_usage == pytest.approx(shares / len(engines))


def values(text, name):
    """Return one metric's values. Only its lines are parsed: one bad line fails a whole page."""
    lines = [line for line in text.split(b"\n") if line.startswith(name.encode())]
    families = text_string_to_metric_families(b"\n".join(lines).decode(errors="replace"))
    return [each.value for family in families for each in family.samples if each.name == name]


def test_a_garbled_page_gives_no_reading_or_a_possible_one_that_it_holds():
    for draw in draws(3000):
        text = garbled(VLLM, draw)
        reading, work = parse_metrics(text, 0)
        assert all(map(math.isfinite, work)), text
        if not reading:
            continue
        assert 0 <= reading.waiting < 2**24 and 0 <= reading.kv_usage <= 1, text
        assert reading.kv_capacity is None or 0 < reading.kv_capacity < 2**36, text
        try:
            waiting = values(text, "vllm:num_requests_waiting")
        except ValueError:
            continue
        assert not waiting or reading.waiting == round(sum(waiting)), text
