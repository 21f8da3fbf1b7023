"""Reading an engine's load from its `/metrics`."""

import pytest

from policies import Reading
from router.engines.readings import parse_metrics

# From vLLM 0.32, with most of the cache's labels left out.
VLLM = b"""\
# HELP vllm:num_requests_waiting Number of requests waiting to be processed.
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_running{engine="0",model_name="chat"} 1.0
vllm:num_requests_waiting{engine="0",model_name="chat"} 3.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="chat",reason="capacity"} 3.0
vllm:kv_cache_usage_perc{engine="0",model_name="chat"} 0.25
vllm:prefix_cache_queries_created{engine="0",model_name="chat"} 1.7981986470202327e+09
vllm:prompt_tokens_total{engine="0",model_name="chat"} 1.62e+06
vllm:generation_tokens_total{engine="0",model_name="chat"} 21.0
vllm:cache_config_info{_block_size_resolved="True",block_size="128",\
effective_attention_block_size="128",engine="0",hash_block_size="None",\
kv_cache_dtype_skip_layers="[]",kv_cache_size_tokens="23296",num_gpu_blocks="182",\
num_gpu_blocks_override="None",user_specified_block_size="False"} 1.0
"""


def test_vllms_own_lines_are_read():
    assert parse_metrics(VLLM, 5) == (Reading(5, 3, 0.25, 23296), (1_620_000, 21, 0.25))


def test_a_data_parallel_servers_engines_are_added_up():
    second = VLLM.replace(b'engine="0"', b'engine="1"').replace(b"0.25", b"0.75")
    assert parse_metrics(VLLM + second, 5)[0] == Reading(5, 6, 0.5, 2 * 23296)


def test_capacity_follows_from_the_blocks_where_it_is_not_given():
    older = VLLM.replace(b'kv_cache_size_tokens="23296",', b"")
    assert parse_metrics(older, 5)[0].kv_capacity == 182 * 128
    assert parse_metrics(older * 2, 5)[0].kv_capacity == 182 * 128  # each has the sum


def test_requests_that_wait_for_something_other_than_room_are_told_apart():
    deferred = b'vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 2.0\n'
    assert parse_metrics(VLLM + deferred, 5)[0] == Reading(5, 3, 0.25, 23296, deferred=2)


@pytest.mark.parametrize("value", [b"NaN", b"+Inf", b"-1", b"1e999", b"1e15", b"\xff", b"1x", b""])
@pytest.mark.parametrize("figure", [b"3.0", b"0.25"])
def test_one_impossible_figure_spoils_the_reading(figure, value):
    assert parse_metrics(VLLM + VLLM.replace(figure, value), 5)[0] is None


@pytest.mark.parametrize("tokens", [b"0", b"1", b"9" * 18])
def test_an_impossible_capacity_is_unknown(tokens):
    assert parse_metrics(VLLM.replace(b"23296", tokens), 5)[0] == Reading(5, 3, 0.25)


def test_a_cache_whose_use_is_not_given_is_not_taken_for_empty():
    assert parse_metrics(VLLM.replace(b"kv_cache_usage", b"other"), 5)[0].kv_capacity is None


@pytest.mark.timeout(60)
def test_a_long_word_does_not_stop_the_router():
    assert parse_metrics(VLLM.replace(b"True", b"a" * 10**6), 5) == parse_metrics(VLLM, 5)
