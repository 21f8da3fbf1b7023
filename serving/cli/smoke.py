"""`sluice doctor --smoke`: sends a request down each path of a running app."""

import http.client
import itertools
import json
import os
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from serving.cli.client import NO_PROXY, AdminClient
from serving.config.role import stage_of
from serving.doctor.findings import Finding, fault, ok, warning

KEY_VARIABLE = "SLUICE_API_KEY"
ROUNDS = 12  # of requests, in which the Router is expected to choose every split pair
MOST_AT_ONCE = 16

_CHECK = "smoke"
_NOT_THIS_ROUTE = (400, 404, 405, 501)  # as a model that only embeds, or only chats, answers

Json = dict[str, Any]
Pair = tuple[str, str]  # the names of a prefill replica and a decode replica


@dataclass(frozen=True)
class _Reply:
    status: int  # 0 if there was no answer
    request_id: str
    problem: str = ""


class SmokeTest:
    """Sends small requests as a client does. With keys, they are billed to the key's tenant."""

    def __init__(self, admin: AdminClient, timeout: float | None) -> None:
        self._admin = admin
        self._timeout = timeout

    def run(self) -> Iterator[Finding]:
        """Try each model, adapter and split pair of the live config."""
        for model in self._admin.call("GET", "config")["models"]:
            name = str(model["name"])
            first, pair = self._try(name)
            yield first
            if first.level == "ok":
                if pair:
                    yield from self._try_other_pairs(name, pair)
                for adapter in model.get("adapters") or ():
                    yield self._try(str(adapter["name"]))[0]

    def _try(self, name: str) -> tuple[Finding, Pair | None]:
        """Send one request, and return what came of it and the split pair that it was given."""
        reply = self._ask(name)
        if reply.status != 200:
            return _failure(name, reply), None
        explained = self._admin.call("GET", f"requests/{reply.request_id}")["requests"][0]
        first, *again = explained["attempts"]
        pair = (first["prefill"], first["replica"]) if first.get("prefill") else None
        path = " -> ".join(pair or [first["replica"]])
        if any(attempt["after"] == "failure" for attempt in again):
            text = f"{name} failed on {path}, and was answered at another try"
            return fault(_CHECK, text, f"See `sluice logs {first['replica']}`."), pair
        return ok(_CHECK, f"{name} answered on {path}"), pair

    def _try_other_pairs(self, name: str, tried: Pair) -> Iterator[Finding]:
        """Send requests until each pair has had one. A caller cannot choose its replicas."""
        replicas = self._admin.call("GET", "status")["models"][name]["replicas"]
        pairs = set(_split_pairs(replicas))
        left = pairs - {tried}
        with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
            for _ in range(ROUNDS):
                if not left:
                    return
                for finding, pair in threads.map(self._try, [name] * min(len(pairs), MOST_AT_ONCE)):
                    if not pair and finding.level != "ok":
                        yield finding
                        return
                    if pair in left or finding.level != "ok":
                        left -= {pair}
                        yield finding
        for pair in sorted(left):
            text = f"the Router gave no request for {name} to {' -> '.join(pair)}"
            yield warning(_CHECK, text, "Run this again; `sluice status` shows if either is ill.")

    def _ask(self, name: str) -> _Reply:
        """Try routes until one suits the model. If none does, return the first one's refusal."""
        # It is new each time, so that no cache draws it to one replica, and it fills a KV block.
        prompt = f"{uuid.uuid4().hex} " + "Count from one to ten. " * 8
        bodies: dict[str, Json] = {
            "completions": {"prompt": prompt, "max_tokens": 2},
            "chat/completions": {
                "messages": [{"role": "user", "content": prompt}],
                "max_tokens": 2,
            },
            "embeddings": {"input": prompt},
        }
        refusals = []
        for route, body in bodies.items():
            reply = self._post(route, {"model": name, **body})
            if reply.status not in _NOT_THIS_ROUTE:
                return reply
            refusals.append(reply)
        return refusals[0]

    def _post(self, route: str, body: Json) -> _Reply:
        request_id = f"doctor-{uuid.uuid4().hex}"
        headers = {
            "content-type": "application/json",
            "x-request-id": request_id,
            "x-sluice-tenant": "doctor",
        }
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers["authorization"] = f"Bearer {key}"
        url = f"{self._admin.url.rstrip('/')}/v1/{route}"
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        try:
            with NO_PROXY.open(request, timeout=self._timeout) as response:
                response.read()
                return _Reply(response.status, request_id)
        except urllib.error.HTTPError as error:
            return _Reply(error.code, request_id, _message(error.read()))
        except (OSError, http.client.HTTPException) as error:
            return _Reply(0, request_id, str(error))
        except ValueError:  # its text would show the header
            return _Reply(401, request_id, "The key cannot be sent in a header.")


def _split_pairs(replicas: list[Json]) -> Iterator[Pair]:
    ready = [each for each in replicas if each["state"] == "ready" and not each["workerIndex"]]
    for first, second in itertools.permutations(ready, 2):
        stages = stage_of(first["role"]), stage_of(second["role"])
        if stages == ("prefill", "decode") and first["group"] == second["group"]:
            yield first["name"], second["name"]


def _failure(name: str, reply: _Reply) -> Finding:
    text = f"{name} got {reply.status or 'no answer'}: {reply.problem}"
    if reply.status in (401, 403):
        return fault(_CHECK, text, f"Set {KEY_VARIABLE} to the key of a tenant that may use it.")
    return fault(_CHECK, text, f"See `sluice status`, and `sluice explain {reply.request_id}`.")


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")[:200]
