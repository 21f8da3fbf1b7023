"""Keys on a running app: `sluice key`, a team's own views, and the read-only token.

The Fleet is the real one, less Ray, so each change goes to disk and comes back in a table.
"""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from router.config.admin_token import READ_TOKEN_VARIABLE, TOKEN_VARIABLE, read_token
from router.config.keys import hash_of, name_of
from router.request.body import Route
from serving.cli.client import KEY_VARIABLE
from serving.cli.main import app as cli
from serving.fleet.operations import Admin
from tests.router.rig import ADMIN, HELLO, TOKEN, until
from tests.serving.fleet.fakes import reconciler_without_ray

pytestmark = pytest.mark.slow

PATHS = yaml.safe_load((Path(__file__).parents[3] / "docs/openapi.yaml").read_text())["paths"]
OPERATIONS = [(method.upper(), path) for path in PATHS for method in PATHS[path]]
READ_ONLY = {"authorization": f"Bearer {read_token(TOKEN)}"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def named(name, **fields):
    """Return a config's entry for the key whose text is its name."""
    return {"name": name, "hash": hash_of(name.encode()), **fields}


class Company:
    """An app with one model, and the `sluice` command pointed at it."""

    def __init__(self, rig, folder):
        self.rig = rig
        self.file = folder / "app.yaml"
        self._folder = folder

    def write(self, *tenants, model=(), **settings):
        chat = {"name": "chat", "endpoints": [self._engine.url], "model": "served", **dict(model)}
        args = {"models": [chat], "tenants": list(tenants), "stateDir": str(self._folder)}
        args |= settings
        self.file.write_text(
            yaml.safe_dump({"applications": [{"import_path": "serving.app:build", "args": args}]})
        )
        return args

    async def start(self, *tenants, **settings):
        rig = self.rig
        self._engine = await rig.simulated()
        self._fleet = reconciler_without_ray("company")
        await self._fleet.start("deploy", self.write(*tenants, **settings))
        self._fleet.close()
        rig.fleet, rig.ledger, rig.offer = self, self._folder / "usage.db", lambda *_: None
        await rig.start()
        await until(lambda: rig.router.snapshots.can_serve("chat", None))

    async def sync(self, report):
        return await self._fleet.sync(report)

    async def admin(self, operation, *arguments):
        return await getattr(Admin(self._fleet), operation)(*arguments)

    async def run(self, *argv, env=None, stdin=None):
        env = {TOKEN_VARIABLE: TOKEN} if env is None else env
        argv = [*map(str, argv), "--url", self.rig.url]
        invoke = CliRunner().invoke
        return await asyncio.to_thread(invoke, cli, argv, stdin, env, catch_exceptions=False)

    async def add(self, *argv):
        done = await self.run("key", "add", *argv)
        assert done.exit_code == 0, done.output
        return done.stdout.strip()

    async def keys(self):
        listed = json.loads((await self.run("key", "list", "--json")).stdout)["keys"]
        return {key["name"]: key for key in listed}

    async def ask(self, key, **headers):
        reply = await self.rig.complete(headers=bearer(key) | headers, max_tokens=2)
        assert await self.rig.at_rest()
        return reply


@pytest.fixture
def company(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # which has no admin token
    return Company(rig, tmp_path)


async def test_a_key_works_from_its_add_to_its_revoke_and_is_named_in_between(company, rig):
    await company.start({"name": "search", "keys": [hash_of(b"bare")]})
    alice = await company.add("search", "alice", "--expires", "90d", "--limit", "tokensPerDay=2M")
    assert (await company.keys())["alice"]["lastUsed"] is None
    assert (await company.ask(alice, **{"x-request-id": "hers"})).status == 200
    assert (await company.ask("bare")).status == 200

    listed = (await company.keys())["alice"]
    lifetime = datetime.fromisoformat(listed["expires"]) - datetime.fromisoformat(listed["created"])
    assert abs(lifetime - timedelta(days=90)) < timedelta(minutes=5)
    assert listed["limits"] == {"tokensPerDay": 2_000_000} and listed["lastUsed"]
    assert "tokensPerDay=2000000" in (await company.run("key", "list", "search")).stdout
    rows = (await rig.get("/admin/usage?by=key", ADMIN)).json["rows"]
    assert {row["key"] for row in rows} == {"alice", name_of(hash_of(b"bare"))}
    assert "alice" in (await company.run("explain", "hers")).stdout

    assert (await company.run("key", "revoke", "search", "alice")).exit_code == 0
    assert (await company.ask(alice)).status == 401
    assert "revoked alice" in (await company.run("history")).stdout
    assert not any(alice.encode() in f.read_bytes() for f in company.file.parent.rglob("*.*"))


async def test_a_keys_limit_holds_it_alone_and_can_be_raised(company):
    await company.start({"name": "search"})
    alice = await company.add("search", "alice", "--limit", "requests-per-minute=1")
    bob = await company.add("search", "bob")
    assert [(await company.ask(key)).status for key in (alice, bob, bob)] == [200, 200, 200]
    await company.run("key", "edit", "search", "alice", "--limit", "tokensPerDay=1")
    assert (await company.ask(alice)).status == 429
    lifted = ("--limit", "requestsPerMinute=none", "--limit", "tokensPerDay=none")
    await company.run("key", "edit", "search", "alice", *lifted)
    assert (await company.ask(alice)).status == 200


async def test_a_key_stops_at_its_expiry_with_no_change_of_config(company, rig, monkeypatch):
    await company.start({"name": "search", "keys": [named("temp", expires="2999-01-01")]})
    assert (await company.ask("temp")).status == 200
    then = datetime(2999, 1, 1, tzinfo=UTC).timestamp()
    monkeypatch.setattr("router.clock.LiveClock.unix_time", property(lambda _: then))
    for reply in await company.ask("temp"), await rig.get("/v1/usage", bearer("temp")):
        assert reply.status == 401 and "expired at 2999-01-01T00:00:00Z" in reply.error["message"]


async def test_an_existing_key_can_be_added_once_and_never_after_its_revoke(company):
    await company.start({"name": "search"})
    add = ("key", "add", "search", "old", "--stdin")
    assert (await company.run(*add, stdin="\ufefftheir-key\r\n")).exit_code == 0
    assert (await company.ask("their-key")).status == 200
    await company.run("key", "revoke", "search", hash_of(b"their-key")[7:15])
    assert "was revoked" in (await company.run(*add, stdin="their-key")).stderr


async def test_a_mistake_is_named_and_changes_nothing(company):
    await company.start({"name": "search", "keys": [named("alice")]})
    before = await company.keys()
    mistakes = {
        "add serach bob": "did you mean 'search'",
        "add search alice": "already has a key named 'alice'",
        "add search bob --expires 2020-01-01": "has passed",
        "add search bob --expires soon": "should be like 90d",
        "add search bob --limit tokenPerDay=1": "did you mean 'tokensPerDay'",
        "add search bob --limit 5": "NAME=VALUE",
        "edit search alice --expires 1d": "change it there",
        "revoke search bob": "no working key 'bob'",
        "revoke search sk-sluice-abc": "name or its hash",
    }
    for argv, words in mistakes.items():
        done = await company.run("key", *argv.split())
        assert done.exit_code == 1 and words in done.stderr, argv
    assert await company.keys() == before


async def test_the_first_key_names_the_callers_that_it_would_lock_out(company, rig):
    await company.start({"name": "search"})
    for tenant in ("search", "nightly", "nightly"):
        await company.ask("none", **{"x-sluice-tenant": tenant})
    await rig.handle.completions({"model": "chat", "prompt": "Hi", "max_tokens": 1}, tenant="ray")
    company.write({"name": "search", "keys": [named("alice")]})

    preview = await company.run("apply", company.file, "--dry-run")
    assert preview.exit_code == 0 and "would get 401: nightly (2 requests)\n" in preview.stderr
    for argv in ("apply", company.file), ("key", "add", "search", "bob"):
        refused = await company.run(*argv)
        assert refused.exit_code == 1 and "nightly (2 requests)." in refused.stderr
    assert (await company.ask("none")).status == 200

    forced = await company.run("apply", company.file, "--force")
    assert "must now send theirs: search (1 request)" in forced.stderr
    assert (await company.ask("none")).status == 401


async def test_a_refusal_for_a_lockout_also_says_what_else_force_would_undo(company, rig):
    await company.start({"name": "search"})
    await company.ask("none")
    await rig.request("PUT", "/admin/objectives/nightly", json={"priority": -1}, headers=ADMIN)
    company.write({"name": "search", "keys": [named("alice")]})
    refused = (await company.run("apply", company.file)).stderr
    assert "default (1 request)" in refused and "objectives" in refused


async def test_keys_can_be_handed_out_before_they_are_required(company):
    await company.start({"name": "search"}, auth="none")
    await company.ask("none", **{"x-sluice-tenant": "search"})
    alice = await company.add("search", "alice")
    assert (await company.ask("none", **{"x-sluice-tenant": "search"})).status == 200
    company.write({"name": "search"})
    assert (await company.run("apply", company.file)).exit_code == 0
    assert [(await company.ask(key)).status for key in (alice, "none")] == [200, 401]


async def test_a_team_sees_its_own_through_the_commands(company, rig):
    search = {"name": "search", "keys": [named("alice")], "limits": {"tokensPerMonth": 1000}}
    await company.start(search, {"name": "zulu", "keys": [named("zed")]})
    used = (await company.ask("alice", **{"x-request-id": "ours"})).json["usage"]["total_tokens"]
    await company.ask("zed", **{"x-request-id": "theirs"})

    report = (await rig.get("/v1/usage", {"x-api-key": "alice"})).json
    assert report["total"]["requests"] == 1
    assert report["limits"]["tokensPerMonth"]["left"] == 1000 - used
    env = {KEY_VARIABLE: "alice"}
    for argv in ["usage"], ["status"], ["explain", "ours"]:
        done = await company.run(*argv, env=env)
        assert done.exit_code == 0 and "search" in done.stdout and "zulu" not in done.output
    assert (await company.run("ui", "--print", env=env)).stdout.endswith("#token=alice\n")
    assert "No request has this id" in (await company.run("explain", "theirs", env=env)).stderr
    assert (await company.run("key", "list", env=env)).exit_code == 1


async def test_a_refused_request_names_its_key_and_no_model_that_its_team_may_not_use(company, rig):
    await company.start({"name": "search", "keys": [named("alice"), named("bob")], "models": []})
    assert (await rig.complete(headers=bearer("alice"), model="typo")).status == 404
    unreadable = await rig.request("POST", "/v1/completions", headers=bearer("bob"), data=b"{")
    assert unreadable.status == 400
    assert await rig.at_rest()

    for key in "alice", "bob":
        (listed,) = (await rig.get(f"/v1/requests?key={key}", bearer("bob"))).json["requests"]
        assert listed["key"] == key and "chat" not in json.dumps(listed)


async def test_without_keys_nobody_has_a_teams_view(company, rig):
    await company.start({"name": "search"})
    for view in ("status", "overview", "usage", "requests", "requests/x"):
        assert (await rig.get(f"/v1/{view}", {"x-sluice-tenant": "search"})).status == 401


async def test_no_route_that_a_key_reaches_names_another_tenant(company, rig):
    """Every route is called while another tenant floods the model, and again afterwards."""
    rig.set_timings(history_step=0.02)
    limits = {"tokensPerDay": "1G"}
    other = {"name": "zulu", "keys": [named("zulus-key", limits=limits)], "limits": limits}
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 1}}
    await company.start(
        {"name": "search", "keys": [named("alice")], "limits": limits},
        other,
        flowControl={"saturationController": gate},
    )
    ours, theirs = (bearer(key) | {"x-request-id": "same"} for key in ("alice", "zulus-key"))
    answer = (await rig.complete(headers=theirs, max_tokens=1)).json["id"]
    await rig.complete(headers=theirs, model="missing")
    await rig.start_batches(company.file.with_name("batches"))
    client = rig.openai().with_options(api_key="zulus-key")
    body = {"model": "chat", "prompt": "zulu", "max_tokens": 1}
    line = {"custom_id": "zulu", "method": "POST", "url": "/v1/completions", "body": body}
    file = await client.files.create(file=("zulu", json.dumps(line).encode()), purpose="batch")
    job = await client.batches.create(
        input_file_id=file.id,
        endpoint=line["url"],
        completion_window="24h",
        metadata={"of": "zulu"},
    )

    async def sweep(operations):
        seen = ""
        body = {"model": "chat", "prompt": "Hi", "messages": HELLO, "input": "Hi", "max_tokens": 1}
        claiming = ours | {"x-sluice-tenant": "zulu"}
        for method, path in operations:
            for name in (
                ("same", "waited", "chat", answer, file.id, job.id) if "{" in path else ("",)
            ):
                target = path.format_map(dict.fromkeys(_placeholders(path), name))
                queries = ("", "?tenant=zulu", "?by=month,tenant,key,model", "?key=zulus-key")
                for query in queries if method == "GET" else ("",):
                    reply = await rig.request(method, target + query, headers=claiming, json=body)
                    text = f"{reply.data!r} {reply.headers}"
                    assert "zulu" not in text, (method, target + query)
                    assert reply.status == 401 or not path.startswith(("/admin", "/metrics"))
                    seen += text
        return seen

    flood = [await rig.begin(headers=theirs, max_tokens=4000, ignore_eos=True) for _ in range(3)]
    waiting = await rig.begin(headers=ours | {"x-request-id": "waited"}, max_tokens=1)
    async with asyncio.timeout(20):
        while b"zulu" not in (await rig.get("/admin/overview", ADMIN)).data:
            await asyncio.sleep(0.01)
    inference = {route.value for route in Route}
    assert "search" in await sweep([each for each in OPERATIONS if each[1] not in inference])
    for task in flood:
        task.cancel()
    await waiting
    assert "search" in await sweep(OPERATIONS)
    for view in ("status", "usage", f"requests/{answer}"):  # so there was something to leak
        assert b"zulu" in (await rig.get(f"/admin/{view}", ADMIN)).data


async def test_the_read_only_token_changes_nothing_and_reveals_no_secret(company, rig):
    await company.start({"name": "search", "keys": [named("alice")]}, model={"apiKey": "hunter2"})
    await company.ask("alice", **{"x-request-id": "chat"})
    allowed = set()
    for method, path in OPERATIONS:
        if path.startswith(("/admin", "/metrics")):
            target = path.format_map(dict.fromkeys(_placeholders(path), "chat"))
            reply = await rig.request(method, target, headers=READ_ONLY, json={})
            assert reply.status in (200, 403), (method, path)
            for secret in ("hunter2", TOKEN, hash_of(b"alice")):
                assert secret.encode() not in reply.data
            if reply.status == 200:
                allowed.add(f"{method} {path.removeprefix('/admin')}")
    readable = ("status", "overview", "usage", "requests", "requests/{name}", "keys", "metrics")
    assert allowed == {f"GET /{path}" for path in readable}
    assert (await company.ask(read_token(TOKEN))).status == 401
    env = {READ_TOKEN_VARIABLE: read_token(TOKEN)}
    assert "alice" in (await company.run("key", "list", env=env)).stdout
    link = await company.run("ui", "--print", env=env | {TOKEN_VARIABLE: TOKEN})
    assert link.stdout.endswith(f"#token={read_token(TOKEN)}\n")


async def test_the_read_only_token_gets_no_output_of_an_engine(rig):
    await rig.start()
    rig.fleet.reply.body["warnings"] = ["the file has changed:\n  command: --password x"]
    replicas = [
        {"id": "a", "state": "starting", "message": "its last line of output"},
        {"id": "b", "state": "pending", "message": "no node has a free GPU"},
    ]
    old = {"replicas": replicas, "rollout": {"message": "exit 1\nlog"}}
    rig.fleet.reply.body["models"]["old"] = old
    assert b"password" in (await rig.get("/admin/status", ADMIN)).data
    shown = (await rig.get("/admin/status", READ_ONLY)).json
    assert shown["warnings"] == ["the file has changed:"]
    assert shown["models"]["old"]["rollout"]["message"] == "exit 1"
    assert shown["models"]["old"]["replicas"] == [{"id": "a", "state": "starting"}, replicas[1]]


def _placeholders(path):
    return [part[1:-1] for part in path.split("/") if part.startswith("{")]
