"""`sluice doctor --smoke`, against a stand-in app. tests/e2e/test_doctor.py has a real one."""

import itertools

import pytest

ROLES = {"p0": "prefill", "d0": "decode", "d1": "decode"}


@pytest.fixture
def smoke(doctor, server):
    """A function that runs the smoke test on an app whose requests take these attempts in turn."""

    def smoke(*attempts, refusal=lambda path, headers, body: None, **model):
        turns = itertools.cycle(attempts)
        ready = {"state": "ready", "group": 0, "workerIndex": 0}
        replicas = [ready | {"name": name, "role": role} for name, role in ROLES.items()]

        def answer(path, headers, body):
            if path.startswith("/admin/requests/"):
                return 200, {"requests": [{"attempts": next(turns)}]}
            if path == "/admin/config":
                return 200, {"models": [{"name": "chat", **model}]}
            if path.startswith("/admin/"):
                return 200, {"models": {"chat": {"replicas": replicas}}}
            status = refusal(path, headers, body)
            return status or 200, {"error": {"message": "No."}}

        server.answer = answer
        found = doctor("--smoke", "--url", server.url, only=("ok", "warning", "fault"))
        return found[found.rindex("\n", 0, found.index("chat ")) + 1 :].splitlines()

    return smoke


def on(replica, prefill=None, after="arrival"):
    return {"after": after, "replica": replica, "prefill": prefill}


def test_an_adapter_is_tried_under_its_own_name(smoke):
    def refusal(path, headers, body):
        return body["model"] == "tuned" and 502

    model, adapter = smoke([on("a")], refusal=refusal, adapters=[{"name": "tuned"}])
    assert model.startswith("ok: chat answered on a")
    assert adapter.startswith("fault: tuned got 502: No.") and "sluice explain doctor-" in adapter


def test_a_model_that_only_embeds_is_asked_to_embed(smoke):
    (found,) = smoke([on("a")], refusal=lambda path, *_: path != "/v1/embeddings" and 404)
    assert found.startswith("ok")


def test_a_key_comes_from_the_environment(smoke, monkeypatch):
    def refusal(path, headers, body):
        return headers.get("authorization") != "Bearer k" and 401

    assert "Set SLUICE_API_KEY" in smoke([on("a")], refusal=refusal)[0]
    monkeypatch.setenv("SLUICE_API_KEY", "k")
    assert smoke([on("a")], refusal=refusal)[0].startswith("ok")


def test_a_split_pair_that_fails_is_a_fault_though_the_request_is_answered(smoke):
    broken = [on("d1", "p0"), on("d0", "p0", after="failure")]
    sound, failed = smoke([on("d0", "p0")], [on("d0", "p0")], broken)
    assert sound.startswith("ok: chat answered on p0 -> d0")
    assert failed.startswith("fault: chat failed on p0 -> d1")


def test_a_pair_that_gets_no_request_is_not_passed_over(smoke):
    assert "warning: the Router gave no request for chat to p0 -> d1" in smoke([on("d0", "p0")])[1]
