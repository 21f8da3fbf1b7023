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


def test_vllms_lines():
    assert parse_metrics(VLLM, 5) == (Reading(5, 3, 0.25, 23296), (1_620_000, 21, 0.25))


def test_a_data_parallel_servers_engines_are_added_up():
    second = VLLM.replace(b'engine="0"', b'engine="1"').replace(b"0.25", b"0.75")
    assert parse_metrics(VLLM + second, 5)[0] == Reading(5, 6, 0.5, 2 * 23296)


def test_capacity_follows_from_the_blocks_where_it_is_not_given():
    older = VLLM.replace(b'kv_cache_size_tokens="23296",', b"")
    assert parse_metrics(older, 5)[0].kv_capacity == 182 * 128


@pytest.mark.parametrize("value", [b"NaN", b"+Inf", b"-1", b"1e999", b"1e308", b"\xff"])
def test_garbage_is_no_reading(value):
    assert parse_metrics(b"vllm:num_requests_waiting %b\n" % value * 2, 5)[0] is None
