"""The metrics against their documentation, and deploy/monitoring against a real Prometheus."""

import asyncio
import json
import math
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from policies.faults import Fault
from router.config.admin_token import metrics_token
from router.config.routing import Access, Monitoring
from router.flow.config import TenantLimits
from router.request.record import RequestRecord
from router.table import GpuSharing, Scale
from serving.simulated.scheduler import Scheduler, SchedulerLimits
from serving.simulated.server import EngineMetrics
from tests.e2e.harness import free_port
from tests.router.rig import TOKEN, backend, config, model, until
from tests.router.scripted import hang, reply

ROOT = Path(__file__).parents[3]
SHIPPED = ROOT / "deploy/monitoring"
RULES = yaml.safe_load((SHIPPED / "alerts.yaml").read_text())["groups"][0]["rules"]
CASES = Path(__file__).with_name("alert_cases.yaml")
# The labels that FLOW stands for in the manual, by the first word of a metric's name.
FLOW_LABELS = {
    "sluice": {"model", "tenant", "priority"},
    "llm": {"fairness_id", "priority", "inference_pool", "model_name", "target_model_name"},
}


def program(name):
    """Return the path of one of Prometheus's programs, or skip the test."""
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH; Debian's prometheus has it")


def promtool(*arguments, stdin=None):
    done = subprocess.run([program("promtool"), *arguments], input=stdin, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.fixture
async def traffic(rig, tmp_path):
    """Start an app that has every metric, and return a function that makes each of them move."""
    rig.ledger = tmp_path / "usage.db"
    engine = await rig.scripted()
    idle = Scheduler(SchedulerLimits())
    engine.metrics = EngineMetrics(idle, "served").scrape
    objectives = [{"name": "batch", "priority": -1}]
    models = {"chat": model(limit=1, objectives=objectives), "absent": model()}
    await rig.start(engine, **models)
    limits = {"default": TenantLimits.model_validate({"concurrency": 9, "tokensPerDay": "1G"})}
    monitoring = Monitoring.model_validate({"eppMetrics": "llm_d_epp"})
    rig.offer([backend(engine)], replace(config(**models), limits=limits, monitoring=monitoring))
    scale = Scale("chat", "server", 1, {"more-load": 1}, {"needed": 1.0})
    fault = Fault("chat", "mine:Policy", "desired", 1, "KeyError", "")
    sharing = GpuSharing("chat", {"asleep": 1}, {"idle": 1}, {"wake": 2.0})
    rig.fleet.table = replace(rig.fleet.table, scales=(scale,), sharing=(sharing,), faults=(fault,))
    await until(lambda: rig.front.config.limits)
    await until(lambda: rig.router.engines.metrics_page(engine.name))
    moved = RequestRecord(0, "", "chat", "default", None, 0, False, passed_over=(("big", "down"),))
    rig.router.metrics.record(moved, ())
    brief = {"x-llm-d-inference-ttl": "1ms"}

    async def one_round():
        engine.next.append(hang)
        paused = await rig.begin(headers={"x-sluice-objective": "batch"})
        await until(lambda: not engine.next)
        await rig.complete(stream=True)
        await paused
        engine.next.append(hang)
        running = await rig.begin()
        await until(lambda: not engine.next)
        await rig.complete(headers=brief)
        running.cancel()
        engine.next.append(reply(500))
        await rig.complete()
        await rig.complete(model="absent", headers=brief)
        await rig.complete(model="unknown")
        await rig.complete()
        await rig.at_rest()

    await one_round()
    return one_round


def documented():
    """Yield the name of each metric in the manual's tables, with its type and labels."""
    row = r"\n\| `(\w+)` \| (counter|gauge|histogram) \|(.*?)\|"
    for name, kind, labels in re.findall(row, (ROOT / "docs/operations.md").read_text()):
        flow = FLOW_LABELS[name.split("_")[0]] if "FLOW" in labels else ()
        yield name, (kind, {*re.findall(r"`(\w+)`", labels), *flow})


async def test_what_is_served_is_what_is_documented(rig, traffic):
    served = {}
    for family in text_string_to_metric_families((await rig.get("/metrics")).data.decode()):
        name = f"{family.name}_total" if family.type == "counter" else family.name
        served[name] = family.type, {key for s in family.samples for key in s.labels} - {"le"}
    assert served == dict(documented())


async def test_the_metrics_pass_prometheus_own_lint(rig, traffic):
    served = (await rig.get("/metrics")).data
    # promtool takes the "d" in EPP's own prefix for a unit, days.
    promtool("check", "metrics", stdin=served.replace(b"llm_d_epp_", b"epp_"))


def test_each_alert_fires_when_it_should_and_only_then():
    assert set(re.findall(r"alertname: (\w+)", CASES.read_text())) == {r["alert"] for r in RULES}
    promtool("check", "config", "--syntax-only", SHIPPED / "prometheus.yaml")
    promtool("test", "rules", CASES)


def queries():
    """Yield every query of the dashboard and the alerts.

    An alert's thresholds are removed, so that its query has data even while all is well.
    """
    for panel in json.loads((SHIPPED / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m")
    for rule in RULES:
        yield re.sub(r" (==|>) [\d.]+", "", rule["expr"]).replace(" and (", " + (")


@pytest.fixture
async def prometheus(rig, traffic, tmp_path):
    """An HTTP session with a real Prometheus, which scrapes the app under the shipped config."""
    settings = yaml.safe_load((SHIPPED / "prometheus.yaml").read_text())
    settings["global"]["scrape_interval"] = "500ms"
    settings["scrape_configs"][0]["static_configs"][0]["targets"] = [rig.url.split("//")[1]]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    (tmp_path / "metrics-token").write_text(f"{metrics_token(TOKEN)}\n")
    address = f"127.0.0.1:{free_port()}"
    flags = "--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=error"
    command = [program("prometheus"), *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        async with aiohttp.ClientSession(f"http://{address}") as session:
            yield session
        server.kill()


async def has_data(prometheus, query):
    try:
        async with prometheus.get("/api/v1/query", params={"query": query}) as response:
            if response.status == 503:  # it is starting
                return False
            answer = await response.json()
    except aiohttp.ClientConnectionError:
        return False
    assert answer["status"] == "success", answer
    return any(math.isfinite(float(each["value"][1])) for each in answer["data"]["result"])


@pytest.mark.slow
async def test_every_query_gets_data_from_a_real_prometheus(prometheus, traffic):
    empty = list(queries())
    clock = asyncio.get_running_loop().time
    give_up = clock() + 60
    while empty and clock() < give_up:
        await asyncio.sleep(0.5)
        await traffic()
        empty = [query for query in empty if not await has_data(prometheus, query)]
    assert empty == []


@pytest.mark.slow
async def test_prometheus_scrapes_an_app_that_has_keys(rig, prometheus):
    await until(lambda: rig.fleet.report.version == rig.fleet.table.version)
    rig.offer([], replace(config(secret=model()), access=Access(owners={})))
    async with asyncio.timeout(60):
        while not await has_data(prometheus, 'sluice_ready_replicas{model="secret"}'):
            await asyncio.sleep(0.1)
    assert (await rig.get("/metrics")).status == 401
