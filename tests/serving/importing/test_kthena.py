"""Importing Kthena's resources, and the commands in their pods."""

import pytest

from tests.serving.importing.importer import (
    env,
    imported,
    model_serving,
    pod,
    refusal,
    resource,
    shell,
    vllm,
)

SERVER = "python3 -m vllm.entrypoints.openai.api_server"
PLAIN = vllm("vllm", "serve", "org/m")


def role(name, container=PLAIN, **keys):
    return {"name": name, "entryTemplate": pod(container), **keys}


@pytest.mark.parametrize(
    "container",
    [
        vllm(*SERVER.split(), "--model=org/m", "--max_model_len", "64", "--enforce-eager"),
        shell(f"{SERVER} \\\n  --model 'org/m' \\\n  --max-model-len \"64\" --enforce-eager # why"),
        shell(
            f"set -e\r\nbash boot.sh leader && {SERVER} --enforce-eager "
            "--max-model-len 64 --model org/m 2>&1 | tee log"
        ),
        vllm(args=["org/m", "--max-model-len", "$(LEN)", "--enforce-eager"], env=env(LEN="64"))
        | {"command": None},
        shell(
            'M=org/m; MORE="--max-model-len ${LEN:-64} --enforce-eager"; '
            'exec vllm serve "$M" $MORE >log'
        ),
    ],
)
def test_each_shape_of_command_reads_the_same(container):
    done = imported(model_serving(container))
    assert done.model["model"] == "org/m" and done.aliases == {"org/m": {"chat": 100}}
    assert done.role["engineArgs"] == {"max-model-len": 64, "enforce-eager": True}


def test_a_script_is_read_from_a_config_map():
    script = (
        "#!/bin/bash\nexport NCCL_DEBUG=INFO\nexport IP=$(hostname -i)\nvllm serve $MODEL -tp 2\n"
    )
    config_map = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"run.sh": script}}
    mounts = [{"name": "v", "mountPath": "/scripts"}]
    container = shell("/scripts/run.sh", env=env(MODEL="org/m"), volumeMounts=mounts)
    template = pod(container, volumes=[{"name": "v", "configMap": {"name": "c"}}])
    done = imported(model_serving({"name": "server", "entryTemplate": template}), config_map)
    assert (done.model["model"], done.role["engineArgs"]) == ("org/m", {"tensor-parallel-size": 2})
    assert done.role["env"] == {"MODEL": "org/m", "NCCL_DEBUG": "INFO"}
    assert done.noted("args", "IP: its value is known only when the pod runs")


def test_a_command_is_never_run(tmp_path):
    trace = tmp_path / "ran"
    done = imported(
        model_serving(shell(f"touch {trace}; vllm serve m --seed $(touch {trace}) --dtype `id`"))
    )
    assert not trace.exists() and "engineArgs" not in done.role
    assert done.noted("args", "--seed") and done.noted("args", "touch")


def test_flags_keep_their_values():
    flags = "--no-enable-prefix-caching --revision 1.10 --seed -1 --sizes 1 2"
    flags += ' --o \'["*"]\' --j \'{"a": "$b"}\''
    done = imported(
        model_serving(shell(f"vllm serve m {flags} --lora-modules a=org/a --served-model-name x y"))
    )
    assert done.role["engineArgs"] == {
        "enable-prefix-caching": False,
        "revision": "1.10",
        "seed": -1,
        "sizes": [1, 2],
        "o": '["*"]',
        "j": {"a": "$b"},
    }
    assert done.model["adapters"] == [{"name": "a", "source": "org/a"}]
    assert done.aliases.keys() == {"x", "y"}


def test_no_secret_is_written_out():
    secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    container = shell(
        "vllm serve m --api-key hush --hf-token hush", env=[*env(HF_TOKEN="hush"), secret]
    )
    done = imported(model_serving(container))
    assert "hush" not in str(done)
    assert done.role["env"] == {"HF_TOKEN": {"fromEnv": "HF_TOKEN"}, "A": {"fromEnv": "A"}}


@pytest.mark.parametrize(
    "line", ["vllm serve m --x $API_KEY", "vllm serve m --x $(API_KEY)", "other --x $(API_KEY)"]
)
def test_a_secret_is_not_written_out_where_a_command_uses_it(line):
    done = imported(model_serving(shell(line, env=env(API_KEY="hush", AUTH="Bearer $(API_KEY)"))))
    assert "hush" not in str(done) and done.noted("env[1]", "AUTH")


def test_a_variable_that_no_shell_would_fill_in_is_noted():
    done = imported(model_serving(vllm("other", "--rank", "$(WORKER_INDEX)")))
    assert done.noted("command", "sh -c")


def test_what_a_sourced_script_sets_is_noted_as_left_out():
    config_map = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"env.sh": "export A=b"}}
    mounts = [{"name": "v", "mountPath": "/etc"}]
    container = shell("source /etc/env.sh; vllm serve m", volumeMounts=mounts)
    template = pod(container, volumes=[{"name": "v", "configMap": {"name": "c"}}])
    done = imported(model_serving({"name": "server", "entryTemplate": template}), config_map)
    assert done.noted("args", "env.sh")


@pytest.mark.parametrize(("written", "read"), [("800m", 0.8), ("0.5", 0.5), ("1k", 1000)])
def test_a_target_value_is_a_kubernetes_quantity(written, read):
    metrics = [{"name": "vllm:kv_cache_usage_perc", "targetValue": written}]
    target = {"target": {"targetRef": {"name": "chat"}}, "maxReplicas": 2}
    policy = resource("AutoscalingPolicy", "p", metrics=metrics, homogeneousTarget=target)
    parameters = imported(model_serving(PLAIN), policy).model["autoscaling"]["scalingPolicy"][
        "parameters"
    ]
    assert parameters["metrics"] == [{"name": "kv-usage", "targetValue": read}]


def test_a_server_whose_model_is_an_adapter_routes_to_the_adapter():
    selector = {"matchLabels": {"modelserving.volcano.sh/name": "chat"}}
    done = imported(
        model_serving(shell("vllm serve m --lora-modules sql=org/sql")),
        resource("ModelServer", "s", model="sql", workloadSelector=selector),
        resource(
            "ModelRoute", "r", modelName="ask", rules=[{"targetModels": [{"modelServerName": "s"}]}]
        ),
    )
    assert done.args["aliases"][-1] == {"name": "ask", "targets": [{"model": "sql"}]}


def test_a_misshapen_volume_is_left_out_like_any_other():
    mounts = [{"name": ["v"], "mountPath": "/v"}]
    template = pod(PLAIN | {"volumeMounts": mounts}, volumes=[{"name": ["v"]}])
    assert imported(model_serving({"name": "server", "entryTemplate": template})).noted("volumes")


def test_a_sidecar_may_come_first_and_a_download_from_s3_is_left_out():
    sidecar = {"name": "s", "image": "org/runtime:1", "args": ["--engine", "vllm", "--model", "x"]}
    fetch = {"name": "d", "args": ["--source", "s3://bucket/m", "--output-dir", "/models/m/"]}
    template = pod(sidecar, vllm("vllm", "serve", "/models/m"), initContainers=[fetch])
    done = imported(model_serving({"name": "server", "entryTemplate": template}))
    assert done.model["model"] == "/models/m"
    assert done.noted("containers[0]", "sidecar") and done.noted("initContainers[0]", "every node")


def test_another_engine_keeps_its_command_and_takes_our_port():
    line = "python -m sglang.launch_server m --port 30000 --host=0.0.0.0 --rank $(WORKER_INDEX)"
    done = imported(model_serving(shell(line) | {"image": "sglang"}))
    assert done.role["command"][-1].endswith("--port {port} --host={host} --rank ${WORKER_INDEX}")


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (model_serving(shell("vllm serve $WHICH")), "args: cannot tell which model"),
        (
            model_serving(shell("if x; then M=a; else M=b; fi; vllm serve $M")),
            "cannot tell which model",
        ),
        (model_serving(shell("vllm serve 'm")), "a quote on line 1"),
        (model_serving(shell("A=aaaaaaaaaa;" + "A=$A$A$A$A;" * 40)), "come to over"),
        (model_serving(role("a"), role("b", vllm("vllm", "serve", "n"))), "serve different models"),
        (model_serving(role("prefill")), "needs one named decode"),
        (model_serving(PLAIN, recoveryPolicy="Recreate"), "did you mean 'RoleRecreate'"),
        (model_serving(PLAIN | {"resources": {"limits": {"cpu": 10**400}}}), "a number of CPUs"),
        (model_serving(PLAIN, replicas="many"), "spec.replicas: should be a whole number"),
    ],
)
def test_what_cannot_be_read_is_refused(manifest, words):
    assert words in refusal(manifest)


def test_roles_workers_rollout_topology_and_plugins():
    gpus = {"limits": {"nvidia.com/gpu": "2", "cpu": "1500m"}}
    entry = vllm("vllm", "serve", "m", "-tp", "4", resources=gpus)
    worker = pod(vllm("join", resources=gpus, env=env(A="b")))
    tweaks = {
        "name": "demo-pod-tweaks",
        "config": {"env": env(C="d")},
        "scope": {"target": "Worker"},
    }
    topology = {"groupPolicy": {"highestTierName": "rack"}, "rolePolicy": {"highestTierAllowed": 1}}
    done = imported(
        model_serving(
            role("big", entry, workerReplicas=1, workerTemplate=worker, maxSurge="50%"),
            rolloutStrategy={"type": "RoleRollingUpdate"},
            plugins=[tweaks],
            template={"networkTopology": topology},
        )
    )
    assert done.args["device"] == "gpu" and done.role["resources"] == {"gpus": 2, "cpus": 2}
    assert done.role["worker"] == {"env": {"A": "b"}}
    assert (done.role["maxUnavailable"], done.role["maxSurge"]) == (1, "50%")
    assert done.model["networkTopology"] == {
        "groupPolicy": {"highestTierName": "rack", "mode": "hard"}
    }
    assert done.model["plugins"] == [
        {"name": "replica-tweaks", "config": {"env": {"C": "d"}}, "scope": {"target": "Worker"}}
    ]
    assert done.noted("rolePolicy", "numbered tiers") and done.noted("cpu", "whole CPUs")


def test_autoscaling_of_groups_and_of_roles():
    metrics = [
        {"name": "vllm:num_requests_waiting", "targetValue": 5},
        {"name": "odd", "targetValue": 1},
    ]
    behavior = {"scaleDown": {"stabilizationWindow": "2m", "percent": 50}}
    groups = {"target": {"targetRef": {"name": "chat"}}, "minReplicas": 2, "maxReplicas": 6}
    roles = {
        "targetRef": {"name": "chat"},
        "roles": {"decode": {"minReplicas": 1, "maxReplicas": 3}},
    }
    done = imported(
        model_serving(role("prefill"), role("decode")),
        resource("AutoscalingPolicy", "old", metrics=metrics, behavior=behavior),
        resource(
            "AutoscalingPolicyBinding", "b", policyRef={"name": "old"}, homogeneousTarget=groups
        ),
        resource("AutoscalingPolicy", "new", disaggregatedTarget=roles),
    )
    parameters = {"metrics": [{"name": "queued", "targetValue": 5}], "tolerancePercent": 10}
    assert done.model["autoscaling"] == {
        "minReplicas": 2,
        "maxReplicas": 6,
        "scaleDownDelay": "120s",
        "scalingPolicy": {"pluginRef": "target-metric", "parameters": parameters},
    }
    assert [each.get("autoscaling", {}).get("maxReplicas") for each in done.model["roles"]] == [
        None,
        3,
    ]
    assert done.noted("metrics[1]", "odd") and done.noted("scaleDown.percent")


def test_a_route_becomes_an_alias_and_a_server_names_the_split_roles():
    def server(name, **selector):
        labels = {"modelserving.volcano.sh/name": name}
        return resource(
            "ModelServer", f"{name}-server", workloadSelector={"matchLabels": labels, **selector}
        )

    split = {
        f"{stage}Labels": {"modelserving.volcano.sh/role": stage[0]}
        for stage in ("prefill", "decode")
    }
    targets = [
        {"modelServerName": "a-server", "weight": 70},
        {"modelServerName": "b-server", "weight": 30},
    ]
    premium = {"modelMatch": {"headers": {"tier": {"exact": "x"}}}, "targetModels": targets[:1]}
    done = imported(
        model_serving(PLAIN, name="a"),
        model_serving(role("p"), role("d"), name="b"),
        server("a"),
        server("b", pdGroup=split),
        resource(
            "ModelRoute",
            "r",
            modelName="org/m",
            rules=[premium, {"targetModels": targets}],
            rateLimit={"unit": "minute"},
        ),
    )
    assert done.aliases == {"org/m": {"a": 70, "b": 30}}
    assert [each["name"] for each in done.args["models"][1]["roles"]] == ["prefill", "decode"]
    assert done.noted("rules[0]", "not by headers") and done.noted("rateLimit", "tenants")


def test_a_name_is_composed_as_clients_send_it_and_a_path_is_not():
    apart = "cafe\u0301"
    command = "vllm", "serve", f"/{apart}", "--served-model-name", f"{apart}-1"
    result = imported(model_serving(vllm(*command), name=apart))
    assert (result.aliases, result.model["model"]) == ({"café-1": {"café": 100}}, f"/{apart}")
