"""What the built-in plugins give an engine. vLLM's own parser reads back every command line."""

import fnmatch
import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
from pydantic import TypeAdapter

from serving.engine_args import TUNING_FLAGS, EngineArgs, as_flags, max_loras
from serving.replica.guard import KEY_VARIABLE
from tests.serving.plugins.launches import launches

PARSE = """
import json, sys
from serving.replica.vllm_serve import parse
parsed = {name: vars(parse(argv)) for name, argv in json.load(sys.stdin).items()}

from vllm import envs
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from serving.replica.mends import Mends
parsed["variables"], parsed["failures"] = list(envs.environment_variables), []
Mends(None)
for reason in (None, "stop", "length", "abort", "error"):
    try:
        OpenAIServingResponses._raise_if_error(None, reason, "id")
    except Exception as error:
        parsed["failures"].append([reason, error.status_code])
print(json.dumps(parsed, default=lambda value: getattr(value, "__dict__", str(value))))
"""
MENDS, GUARD = "serving.replica.mends.Mends", "serving.replica.guard.Guard"
LINK, SCHEDULER = "serving.replica.router_link.RouterLink", "serving.replica.scheduler.Scheduler"
OWN = {
    "enforce_eager": False,
    "--max-model-len": "4k",
    "allowed-media-domains": ["a.example", "b.example"],
    "limit-mm-per-prompt": {"image": 2},
    "middleware": "their.Own",
    "disable-log-stats": False,  # which has no `--no-` form in vLLM
}
CASES = {
    "gpu": launches(),
    "cpu": launches("cpu"),
    "own": launches("cpu", roles=[{"engineArgs": OWN}]),
    "off": launches(roles=[{"schedulerPlugin": False}]),
    "theirs": launches(roles=[{"engineArgs": {"scheduler-cls": "a.B"}}]),
    "half": launches(roles=[{"resources": {"gpus": 0.5}}], adapters=[]),
    "nodes": launches(roles=[{"workerReplicas": 1, "engineArgs": {"tp": 8, "pp": 2}}]),
    "wide": launches(roles=[{"workerReplicas": 1, "engineArgs": {"tp": 8, "api-server-count": 2}}]),
    "split": launches(roles=[{"name": "prefill"}, {"name": "decode"}]),
}


@pytest.fixture(scope="module")
def parsed():
    """What vLLM makes of each case's command line, with the variables that it knows."""
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    argvs = {
        f"{case} {name}": [
            re.sub(r"^\{\w*port\}$", "20000", word)
            for word in (*launch.command[3:], *as_flags(launch.engine_args))
        ]
        for case, found in CASES.items()
        for name, launch in found.items()
    }
    done = subprocess.run(
        [sys.executable, "-c", PARSE],
        input=json.dumps(argvs),
        env=os.environ | {KEY_VARIABLE: "as on another node"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("replica", "expected"),
    [
        (
            "gpu chat-0-server-0-0",
            {"model_tag": "org/m", "served_model_name": ["chat"], "port": 20000, "dtype": "auto"}
            | {"enforce_eager": False, "max_num_seqs": None, "nnodes": 1, "headless": False},
        ),
        ("cpu chat-0-server-0-0", {"enforce_eager": True, "dtype": "float32", "max_num_seqs": 8}),
        (
            "own chat-0-server-0-0",
            {"enforce_eager": False, "max_model_len": 4000, "limit_mm_per_prompt": {"image": 2}}
            | {"allowed_media_domains": ["a.example", "b.example"]},
        ),
        ("own chat-0-server-0-0", {"middleware": [MENDS, "their.Own", LINK, GUARD]}),
        ("own chat-0-server-0-0", {"disable_log_stats": False}),
        ("gpu chat-0-server-0-0", {"scheduler_cls": SCHEDULER}),
        ("nodes chat-0-server-0-1", {"scheduler_cls": SCHEDULER}),
        ("off chat-0-server-0-0", {"scheduler_cls": None, "middleware": [MENDS, GUARD]}),
        ("theirs chat-0-server-0-0", {"scheduler_cls": "a.B", "middleware": [MENDS, GUARD]}),
        ("half chat-0-server-0-0", {"max_loras": 4}),
        ("wide chat-0-server-0-0", {"api_server_count": 2, "disable_custom_all_reduce": True}),
        ("wide chat-0-server-0-1", {"api_server_count": None, "disable_custom_all_reduce": True}),
        ("nodes chat-0-server-0-1", {"disable_custom_all_reduce": False}),
        ("half chat-0-server-0-0", {"gpu_memory_utilization": 0.45, "enable_lora": True}),
        ("nodes chat-0-server-0-0", {"nnodes": 2, "node_rank": 0, "headless": False}),
        (
            "nodes chat-0-server-0-1",
            {"nnodes": 2, "node_rank": 1, "headless": True, "tensor_parallel_size": 8}
            | {"master_addr": "10.0.0.5", "master_port": 20000, "data_parallel_rpc_port": 20000},
        ),
    ],
)
def test_vllm_reads_the_flags_as_we_mean_them(parsed, replica, expected):
    assert {name: parsed[replica][name] for name in expected} == expected


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("role", "kv_role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")]
)
def test_split_roles_get_their_connector(parsed, role, kv_role):
    connector = parsed[f"split chat-0-{role}-0-0"]["kv_transfer_config"]
    assert (connector["kv_connector"], connector["kv_role"]) == ("NixlConnector", kv_role)
    assert connector["kv_load_failure_policy"] == "fail"


@pytest.mark.vllm
def test_vllm_has_every_flag_that_we_take_for_tuning(parsed):
    flags = [name.replace("_", "-") for name in parsed["gpu chat-0-server-0-0"]]
    assert [pattern for pattern in TUNING_FLAGS if not fnmatch.filter(flags, pattern)] == []


@pytest.mark.vllm
def test_vllm_knows_every_variable_that_we_set(parsed):
    ours = {name for found in CASES.values() for launch in found.values() for name in launch.env}
    assert {name for name in ours if name.startswith("VLLM_")} <= set(parsed["variables"])


@pytest.mark.vllm
def test_vllm_fails_an_answer_that_it_aborts(parsed):
    assert parsed["failures"] == [["abort", 500], ["error", 500]]


@pytest.mark.parametrize(
    "own",
    [
        {"kv-transfer-config": {"kv_connector": "LMCacheConnectorV1"}},
        {"kv-transfer-config": '{"kv_connector": "LMCacheConnectorV1"}'},
        {"kv-transfer-config.kv_connector": "LMCacheConnectorV1"},
    ],
)
def test_a_role_can_name_another_connector(own):
    found = launches(roles=[{"name": "prefill", "engineArgs": own}, {"name": "decode"}])
    assert found["chat-0-prefill-0-0"].engine_args["kv-transfer-config"] == {
        "kv_connector": "LMCacheConnectorV1",
        "kv_role": "kv_producer",
        "kv_load_failure_policy": "fail",
    }
    addresses = {name: launch.env["VLLM_HOST_IP"] for name, launch in found.items()}
    assert addresses == {"chat-0-prefill-0-0": "10.0.0.5", "chat-0-decode-0-0": "127.0.0.1"}


@pytest.mark.parametrize(
    ("adapters", "args", "slots"),
    [
        (None, {}, 1),
        (0, {}, 4),
        (6, {}, 6),
        (30, {}, 8),
        (6, {"max-loras": 2}, 2),
        (6, {"max-cpu-loras": 3}, 3),
    ],
)
def test_an_engine_has_a_slot_for_each_adapter_within_limits(adapters, args, slots):
    listed = [{"name": f"a{index}", "source": f"org/a{index}"} for index in range(adapters or 0)]
    model = {} if adapters is None else {"adapters": listed}
    (launch,) = launches(roles=[{"engineArgs": args}], **model).values()
    assert max_loras(launch.engine_args) == slots


@pytest.mark.parametrize("is_on", [True, False])
def test_a_simulated_engine_runs_the_scheduler_plugin_unless_the_role_says_not(is_on):
    (launch,) = launches(roles=[{"engine": "simulated", "schedulerPlugin": is_on}]).values()
    assert ("--no-scheduler-plugin" in as_flags(launch.engine_args)) == (not is_on)


def test_only_a_lone_engine_on_part_of_a_gpu_takes_turns_to_load():
    gang = {"workerReplicas": 1, "engineArgs": {"dp": 2}, "resources": {"gpus": 0.5}}
    cases = CASES | {"gang": launches(roles=[gang])}
    alone = {case for case, found in cases.items() if any(x.loads_alone for x in found.values())}
    assert alone == {"half"}


@pytest.mark.parametrize(
    "args",
    [
        {"distributed_executor_backend": "ray"},
        {"data-parallel-backend": "ray"},
        {"uds": "/tmp/socket"},
        {"ssl-certfile": "cert.pem"},
        {"grpc": True},
    ],
)
def test_flags_with_which_an_engine_would_never_be_ready_are_refused(args):
    with pytest.raises(ValueError, match="cannot be"):
        TypeAdapter(EngineArgs).validate_python(args)


@pytest.mark.parametrize(
    ("role", "visible"),
    [
        ({"command": ["x"]}, [""]),
        ({"engine": "simulated"}, [""]),
        ({"command": ["x"], "resources": {"gpus": 0.5}}, [None]),
        ({"command": ["x"], "workerReplicas": 1, "worker": {"resources": {"gpus": 1}}}, ["", None]),
    ],
)
def test_a_process_with_no_gpu_sees_none_and_ray_tells_the_others_theirs(role, visible):
    found = launches(roles=[role]).values()
    assert [launch.env.get("CUDA_VISIBLE_DEVICES") for launch in found] == visible


@pytest.mark.parametrize(
    ("command", "gains"),
    [
        ("vllm serve org/m", True),
        ("/opt/own/bin/vllm serve org/m", True),
        ("python3.12 -m vllm.entrypoints.openai.api_server", True),
        ("docker run image vllm serve org/m", False),
        ("python -m sglang.launch_server", False),
    ],
)
def test_a_command_that_is_vllm_gains_our_middleware(command, gains):
    (launch,) = launches(roles=[{"command": command.split()}]).values()
    added = "--middleware sluice_middleware.Mends --middleware sluice_middleware.Guard"
    assert " ".join(launch.command) == (f"{command} {added}" if gains else command)


def test_cpu_settings_stay_off_a_gpu():
    (on_gpu,), (on_cpu,) = CASES["gpu"].values(), CASES["cpu"].values()
    assert set(on_cpu.env) - set(on_gpu.env) == {
        "CUDA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "VLLM_CPU_KVCACHE_SPACE",
        "VLLM_CPU_OMP_THREADS_BIND",
    }


def test_no_engine_follows_a_media_url_to_another_host():
    for found in CASES.values():
        assert {launch.env["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] for launch in found.values()} == {"0"}


@pytest.mark.parametrize(
    ("device", "own", "flags"),
    [
        ("gpu", {}, (True, 0.8)),
        ("gpu", {"gpu-memory-utilization": 0.7}, (True, 0.7)),
        ("cpu", {}, (None, None)),
    ],
)
def test_a_sleeper_gets_sleep_mode_and_leaves_memory_for_its_neighbours(device, own, flags):
    scaled = {"replicas": 1, "autoscaling": {"minReplicas": 0, "maxReplicas": 1}}
    (launch,) = launches(device, sleep=True, roles=[{"engineArgs": own}], **scaled).values()
    args = launch.engine_args
    assert (args.get("enable-sleep-mode"), args.get("gpu-memory-utilization")) == flags
    assert launch.env["VLLM_SERVER_DEV_MODE"] == "1"
    assert "VLLM_SERVER_DEV_MODE" not in launches(device, **scaled).popitem()[1].env
