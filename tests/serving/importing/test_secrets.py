"""No secret in a manifest reaches an import's output, whether it succeeds or is refused."""

import pytest

from tests.serving.importing.importer import (
    env,
    imported,
    invoke,
    model_serving,
    pod,
    refusal,
    shell,
)

HUB_TOKEN = "hf_" + "cr3t" * 8


def printed(*given):
    """Return all that an import prints, with and without --json."""
    return "".join(invoke(*given, *option).output for option in ([], ["--json"]))


@pytest.mark.parametrize("engine", ["vllm serve m", "python -m other.server"])
@pytest.mark.parametrize(
    "script",
    [
        "ENGINE --api-key s3cr3t",
        "ENGINE --api-key -s3cr3t",
        "ENGINE --api-key=-s3cr3t",
        "ENGINE --admin-api-key 's3 cr3t'",
        "ENGINE --token s3cr3t",
        "ENGINE -api-key s3cr3t",
        "ENGINE -hft s3cr3t",
        "ENGINE --s3.secretAccessKey=s3cr3t",
        "ENGINE --db-pass \\\n s3cr3t",
        "ENGINE --api-key ${KEY:-s3cr3t}",
        "ENGINE --hf-token ${HF_TOKEN:-s3cr3t}",
        "ENGINE --cache redis://:s3cr3t@cache:6379",
        "ENGINE --cache redis://me:p@s3cr3t@cache:6379",
        "ENGINE --tokenizer https://s3cr3t@example.com/t",
        "ENGINE --tokenizer 'https://example.com/t?v=1&X-Amz-Signature=s3cr3t'",
        "ENGINE --lora-modules a=https://me:s3cr3t@example.com/a",
        """ENGINE --loader-config '{"s3": {"secret_key": "s3cr3t"}}'""",
        r'''ENGINE --loader-config "{\"password\": \"s3cr3t\"}"''',
        "ENGINE --header 'Authorization: Bearer s3cr3t'",
        "ENGINE --set db.password=s3cr3t",
        f"ENGINE --whatever {HUB_TOKEN}",
        "K=s3cr3t; ENGINE --api-key $K",
        "export K='s3 cr3t'; ENGINE --password \"$K\"",
        "export hf_token=s3cr3t; ENGINE",
        "PGPASSWORD=s3cr3t ENGINE",
        "export PROXY=http://me:s3cr3t@proxy; ENGINE",
        "DB_PASSWORD=s3cr3t; ENGINE --whatever $DB_PASSWORD",
        'ARGS=(\n --api-key\n s3cr3t\n); ENGINE "${ARGS[@]}"',
        "ARGS='--api-key s3cr3t'; ENGINE $ARGS",
        "hf auth login --token s3cr3t && ENGINE",
        "wandb login s3cr3t; ENGINE",
        "docker login -u me -p s3cr3t example.com; ENGINE",
        "curl -u me:s3cr3t example.com; ENGINE",
        "curl -H 'X-Api-Key: s3cr3t' example.com; ENGINE",
        "echo s3cr3t > ~/.cache/huggingface/token; ENGINE",
        "cat > ~/.cache/huggingface/token <<END\ns3cr3t\nEND\nENGINE",
        "aws configure set aws_secret_access_key s3cr3t; ENGINE",
        "git clone https://me:s3cr3t@example.com/r && ENGINE",
    ],
)
def test_a_secret_in_a_script_is_never_printed(script, engine):
    assert "cr3t" not in printed(model_serving(shell(script.replace("ENGINE", engine))))


@pytest.mark.parametrize("engine", ["vllm serve m", "other"])
@pytest.mark.parametrize(
    ("name", "value", "flags"),
    [
        ("hf_token", "s3cr3t", ""),
        ("AWS_SECRET_ACCESS_KEY", "/s3cr3t/x", ""),
        ("HF_TOKEN_PROD", "s3cr3t", ""),
        ("SECRET_KEY_BASE", "s3cr3t", ""),
        ("OPENAI_APIKEY", "s3cr3t", ""),
        ("DB_PASS", "$s3cr3t", ""),
        ("REDIS_URL", "redis://:s3cr3t@cache", ""),
        ("OTEL_EXPORTER_OTLP_HEADERS", "api-key=s3cr3t,team=a", ""),
        ("STORE", "AccountName=a;AccountKey=s3cr3t", ""),
        ("PEM", "-----BEGIN RSA PRIVATE KEY-----\ns3cr3t", ""),
        ("HUB", HUB_TOKEN, ""),
        ("K", "s3cr3t", "--api-key $K"),
        ("K", "s3cr3t", "--api-key $(K)"),
        ("K", "s3cr3t", "--cache redis://:$(K)@cache"),
        ("DB_PASSWORD", "s3cr3t", "--whatever x-$(DB_PASSWORD)"),
    ],
)
def test_a_secret_variable_is_read_from_the_node(name, value, flags, engine):
    done = imported(model_serving(shell(f"{engine} {flags}", env=env(**{name: value}))))
    assert done.role["env"] == {name: {"fromEnv": name}}
    assert "cr3t" not in str(done)


def test_a_config_maps_key_can_show_a_value_to_be_secret():
    variable = {"name": "A", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "password"}}}
    config_map = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"password": "s3cr3t"}}
    assert "cr3t" not in printed(model_serving(shell("run $(A)", env=[variable])), config_map)


def test_what_only_looks_like_a_secret_is_kept():
    values = {
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/google/key.json",
        "SECRET_NAME": "hub",
        "AUTH_URL": "http://auth:8080/token",
        "REPOSITORY": "ssh://git@example.com/r",
    }
    flags = "--max-num-batched-tokens 64 --tokenizer org/test-7b --eos-token x --api-key test"
    done = imported(model_serving(shell(f"vllm serve org/test-7b {flags}", env=env(**values))))
    assert done.role["env"] == values
    assert done.role["engineArgs"].keys() == {"max-num-batched-tokens", "tokenizer", "eos-token"}


@pytest.mark.timeout(20)
def test_a_long_value_is_searched_at_once():
    value = "a:" * 45_000
    assert imported(model_serving(shell("run", env=env(A=value)))).role["env"] == {"A": value}


def test_a_command_that_needs_its_secret_is_refused_with_advice():
    assert "args: has a secret" in refusal(model_serving(shell("run --db pg://me:s3cr3t@db")))
    assert "has a secret" in refusal(model_serving(shell("vllm serve s3://me:s3cr3t@bucket/m")))


def test_a_worker_a_downloader_a_plugin_and_an_endpoint_print_no_secret():
    fetch = {"args": ["--source", "hf://me:s3cr3t@org/m", "--output-dir", "/m"]}
    role = {
        "name": "server",
        "entryTemplate": pod(shell("vllm serve /m"), initContainers=[fetch]),
        "workerReplicas": 0,
    }
    config = {"env": env(A="pg://me:s3cr3t@db"), "annotations": {"example.com/token": "s3cr3t"}}
    done = imported(model_serving(role, plugins=[{"name": "demo-pod-tweaks", "config": config}]))
    assert "cr3t" not in str(done) and done.model["model"] == "/m"

    worker = pod({"command": ["join", "--auth", "s3cr3t"]})
    role = {"name": "server", "entryTemplate": pod({"command": ["run"]}), "workerReplicas": 1}
    done = imported(model_serving(role | {"workerTemplate": worker}))
    assert done.role["worker"] == {"command": ["join"]}

    objective = {"kind": "InferenceObjective", "metadata": {"name": "a"}}
    assert "cr3t" not in refusal(objective, "--model", "m", "--endpoint", "http://me:s3cr3t@host")


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        (["run", "--api-key", "s3 cr3t", "--eos-token", "x"], ["run", "--eos-token", "x"]),
        (["run", "--api-keys", "s3cr3t", "2-s3cr3t", "-v"], ["run", "-v"]),
        (["run", "--admin_api_key=s3 cr3t", "--password", "--v"], ["run", "--password", "--v"]),
        (["env", "HF_TOKEN=s3cr3t", "run", "--hf-token", "s3cr3t"], ["env", "run"]),
        (["sh", "-c", "run --api-key \\\n 's3 cr3t' -v; next"], ["sh", "-c", "run  -v; next"]),
        (
            ["sh", "-c", "export HF_TOKEN=s3cr3t; run --hf-token=$HF_TOKEN"],
            ["sh", "-c", 'export HF_TOKEN="$HF_TOKEN"; run --hf-token=$HF_TOKEN'],
        ),
    ],
)
def test_another_engine_keeps_the_rest_of_its_command(written, kept):
    result = imported(model_serving({"command": written}))
    assert result.role["command"] == kept
    assert "cr3t" not in str(result) and len(result.notes) > 1
