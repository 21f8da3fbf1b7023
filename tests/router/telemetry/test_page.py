"""The page in a real Chromium, over a real router and simulated engines."""

import asyncio
import re
import shutil
from urllib.parse import quote

import pytest
from msgspec.structs import replace
from playwright.async_api import async_playwright, expect

from router.config.keys import hash_of
from router.control.interface import JobsSeen
from router.jobs import JobSummary
from router.table import AdminReply
from serving.config.file import parse_args
from tests.router.flow.harness import ref
from tests.router.rig import ADMIN, TOKEN, ScaledClock, model, until
from tests.router.scripted import after, hang, report_line, stream

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
MARKUP = "<img/src=x/onerror=alert(1)>"
REPLICA = {"id": "x", "name": "chat-0-server-0-0", "group": 0, "role": "server", "revision": "b2"}
DECISION = {"at": 0, "role": "server", "before": 1, "after": 2, "reason": "more-load"}
FLEET = {
    "groups": {"wanted": 2, "ready": 1},
    "rollout": {"state": "stopped", "revision": "b2", "stableRevision": "a1", "message": None},
    "replicas": [REPLICA | {"state": "failed", "lastFailure": "out of memory"}],
    "autoscaling": {
        "roles": {"server": {"desired": 2, "min": 1, "max": 4}},
        "decisions": [DECISION | {"figures": {"queued": 7}}],
        "problem": None,
    },
}
# How many pixels of a chart have the colour of its first line.
PAINTED = """(chart) => {
  const colour = getComputedStyle(chart.querySelector(".swatch")).backgroundColor.match(/\\d+/g);
  const canvas = chart.querySelector("canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const near = (at) => data[at + 3] > 128 && colour.every((c, i) => Math.abs(data[at + i] - c) < 8);
  return data.filter((_, at) => at % 4 === 0 && near(at)).length;
}"""


@pytest.fixture(autouse=True)
def quick_samples(rig):
    rig.set_timings(history_step=0.1, history_points=3000, history_recent=3000)


@pytest.fixture
async def page():
    """A browser tab. It fails the test if a script fails or breaks the content security policy."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = await browser.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        yield page
        await browser.close()
    assert not [error for error in errors if not re.search("401|404|net::ERR", error)]


async def behind_a_prefix(page, rig, prefix):
    """Serve the app only under a prefix, as Serve's proxy does. Return the URLs that get asked."""
    asked = []

    async def proxy(route):
        url = route.request.url
        asked.append(url)
        if not url.startswith(rig.url + prefix):
            return await route.abort()
        return await route.continue_(url=url.replace(prefix, "", 1))

    await page.route("**/*", proxy)
    return asked


@pytest.mark.slow
async def test_a_flood_is_shown_through_a_gateway_and_under_a_prefix(rig, page):
    rig.fleet.reply = AdminReply(200, {"models": {"chat": FLEET}})
    models = {"chat": model(limit=1, maxRequestsPerFlow=2), "idle": model()}
    await rig.start(await rig.simulated(speed=0.2), root_path="/llm", **models)
    await rig.complete(headers={"x-sluice-tenant": "__proto__"}, max_tokens=2, stream=True)
    for _ in range(3):
        await rig.begin(headers={"x-sluice-tenant": MARKUP}, max_tokens=50_000, stream=True)
    assert (await rig.complete(headers={"x-sluice-tenant": MARKUP})).status == 429
    points = rig.router.history.models["chat"].points
    before = len(points)
    await until(lambda: len(points) > before + 10)

    asked = await behind_a_prefix(page, rig, "/llm")
    await page.goto(f"{rig.url}/llm/ui#token={quote(TOKEN)}")
    await expect(page.locator("#headline")).to_have_text("2 requests waiting: every slot is taken.")
    assert page.url == f"{rig.url}/llm/ui"
    await expect(page.locator(".tenant th")).to_have_text([MARKUP, "__proto__"])
    flood = page.locator(".tenant").first
    for label, text in {"Waiting": "2", "Waits for": "Slots", "Refused": "1"}.items():
        await expect(flood.locator(f"[data-label='{label}']")).to_have_text(text)
    for where, text in {
        "#refusals": "maxRequestsPerFlow",
        "#groups": "out of memory",
        "#scaling": "server 1 → 2",
        "#chart-ttft": "__proto__",
    }.items():
        await expect(page.locator(where)).to_contain_text(text)
    assert await page.locator("#chart-queued").evaluate(PAINTED) > 0

    background = "getComputedStyle(document.body).backgroundColor"
    light = await page.evaluate(background)
    await page.emulate_media(color_scheme="dark")
    await page.set_viewport_size({"width": 340, "height": 700})
    assert await page.evaluate(background) != light
    assert await page.evaluate("document.documentElement.scrollWidth") == 340

    await page.get_by_role("button", name="idle").click()
    await expect(page.locator("#headline")).to_have_text("Nobody is waiting.")
    assert all(url.startswith(f"{rig.url}/llm/") and TOKEN not in url for url in asked)
    await page.close()


@pytest.mark.slow
async def test_the_page_shows_what_the_scheduler_plugins_do(rig, page):
    working, failed = await rig.scripted(), await rig.scripted()
    working.reports = stream(report_line(), report_line(preemptions=12, paced_steps=10**6), hang)
    failed.reports = stream(report_line(fault=MARKUP), hang)
    await rig.start(working, failed)
    await page.goto(f"{rig.url}/ui#token={quote(TOKEN)}")
    figures = page.locator("#figures div")
    await expect(figures.filter(has_text="Engine preemptions").locator("dd")).to_have_text("12")
    await expect(figures.filter(has_text="Paced steps").locator("dd")).not_to_have_text("0")
    await expect(figures.filter(has_text="Sessions held").locator("dd")).to_have_text("0")
    await expect(page.locator(".replica")).to_contain_text(["plugin on", "plugin failed"])
    await expect(page.locator("#notices")).to_contain_text(f"e1 has failed: {MARKUP}")
    await page.close()


async def start_two_teams(rig):
    """Start an app in which `rival` floods `chat`, and has slowed an answer of `search`."""
    rig.clock = ScaledClock(1)
    engine, gate = await rig.scripted(), asyncio.Event()
    search = {"models": ["chat"], "limits": {"costPerMonth": 12.5}}
    rival = {"limits": {"concurrency": 9}}
    tenants = [
        {"name": name, "keys": [{"name": f"{name}-ci", "hash": hash_of(name.encode())}]} | more
        for name, more in (("search", search), ("rival", rival))
    ]
    priced = {"model": "m", "prices": {"input": 1000, "output": 1000}}
    models = [{"name": "chat"} | priced, {"name": "rivals-own"} | priced]
    slots = {"saturationController": ref("concurrency-limit", maxConcurrency=3)}
    slots |= {"preemption": False, "defaultRequestTTL": "1h"}
    await rig.start(engine)
    routing = parse_args({"models": models, "tenants": tenants, "flowControl": slots}).routing()
    rig.offer([engine], routing)
    await until(lambda: rig.front.config == routing)

    def of(tenant, request_id):
        return {"authorization": f"Bearer {tenant}", "x-request-id": request_id}

    await rig.complete(headers=of("search", "alone"))
    engine.next.extend([hang, hang, after(gate), hang])
    for number, tenant in enumerate(("rival", "rival", "search"), 2):
        crowded = await rig.begin(headers=of(tenant, f"{tenant}-{number}"))
        await until(lambda number=number: len(engine.requests) == number)
    rig.clock.advance(15)
    gate.set()
    await crowded
    for tenant in ("rival", "rival", "search"):
        await rig.begin(headers=of(tenant, "later"))
    await rig.complete(headers=of("rival", "rival-failed"), model="absent")
    jobs = [
        JobSummary(f"batch_{name}", name, None, "chat", "in_progress", 2000, 900, 3, 0, 1, 75.0)
        for name in ("search", "rival")
    ]
    rig.gateways[0].owner.control.notify(JobsSeen([jobs[0], replace(jobs[1], late=True)]))
    await until(lambda: rig.router.jobs)


@pytest.mark.slow
async def test_an_admin_sees_every_team_and_a_team_sees_only_its_own(rig, page):
    await start_two_teams(rig)
    await page.goto(f"{rig.url}/ui?model=chat#token={quote(TOKEN)}")
    await expect(page.locator(".tenant th")).to_have_text(["rival", "search"])
    for where, texts in {
        "#requests": ["rival-failed", "search-4", "2 of tenant rival"],
        "#limits": ["rival", "0.01 of 12.5 used"],
        "#batches": ["batch_rival", "batch_search", "903 of 2,000 lines"],
        "#notices": ["batch_rival of rival is too slow"],
    }.items():
        for text in texts:
            await expect(page.locator(where)).to_contain_text(text)

    await page.goto(f"{rig.url}/ui?model=chat#token=search")  # in the same tab, with no reload
    await expect(page.locator("#viewer")).to_have_text("search")
    await expect(page.locator(".tenant th")).to_have_text(["search"])
    await expect(page.locator("#headline")).to_have_text("1 request waiting: every slot is taken.")
    await expect(page.locator("#requests")).to_contain_text("2 of other tenants")
    await expect(page.locator("#limits")).to_contain_text("0.01 of 12.5 used")
    await expect(page.locator("#batches code")).to_have_text(["batch_search"])
    await expect(page.locator("#groups")).to_be_hidden()
    assert "rival" not in await page.content()
    for request_id, shown in (("alone", "completed"), ("rival-failed", "No request has this id")):
        await page.get_by_label("Request id").fill(request_id)
        await page.keyboard.press("Enter")
        await expect(page.locator("#requests")).to_contain_text(shown)
    await page.close()


@pytest.mark.slow
async def test_the_page_says_when_the_token_is_missing_or_wrong_and_when_the_app_is_down(rig, page):
    await rig.start()
    await page.goto(f"{rig.url}/ui/")
    for state, token in (("needs a token or a key", "wrong"), ("was refused", TOKEN)):
        await expect(page.locator("#sign-in")).to_contain_text(state)
        await page.get_by_label("Admin token or API key").fill(token)
        await page.keyboard.press("Enter")
    await expect(page.locator("#pressures")).to_have_text("No replica is ready.")
    await page.reload()
    await expect(page.locator("#link")).to_have_text("Live")

    await page.context.set_offline(True)
    await expect(page.locator("#notices")).to_contain_text("The app is not answering")
    rig.fleet.down = True
    await page.context.set_offline(False)
    await expect(page.locator("#notices")).to_contain_text("The Fleet is not answering")
    await page.close()


async def test_only_the_pages_own_files_are_served_without_the_token(rig):
    await rig.start()
    assert "default-src 'none'" in (await rig.get("/ui")).headers["content-security-policy"]
    assert (await rig.get("/ui/..%2Fpage.py")).status == 404
    assert (await rig.get("/admin/overview")).status == 401
    await until(lambda: rig.router.history.models)
    assert (await rig.get("/admin/overview", ADMIN)).json["models"]["chat"]["history"]
    assert not (await rig.get("/admin/overview?since=inf", ADMIN)).json["models"]["chat"]["history"]
