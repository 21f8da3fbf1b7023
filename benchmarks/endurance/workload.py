"""The fault run's app: its config, its traffic, and what it should hold when at rest."""

import random
from collections import Counter

from benchmarks.endurance.app import App
from benchmarks.endurance.load import in_any_form
from benchmarks.endurance.verdicts import Json, Request

ENGINE_CONCURRENCY = 4  # on each engine of `code`. `chat` has the default gate
CAPPED_CONCURRENCY = 3  # the limit of the tenant `capped`
METERED_PER_MINUTE = 60  # the limit of the tenant `metered`
TENANTS = {"search": 40, "flood": 40, "ads": 10, "capped": 6, "metered": 4}  # % of the traffic


def args_for(app: App, gateways: int) -> Json:
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": ENGINE_CONCURRENCY}}
    code = {"flowControl": {"saturationController": gate}}
    return {
        "gateways": gateways,
        "models": [
            app.model("chat", 2, {"gpus": 1}, stallTimeout=6),
            app.model("code", 2, {"gpus": 1}, stallTimeout=6, **code),
        ],
        "objectives": [
            {"name": "interactive", "priority": 10, "ttft": "1s"},
            {"name": "standard"},
            {"name": "batch", "priority": -10, "ttl": "none"},
        ],
        "tenants": [
            {"name": "search", "weight": 2},
            {"name": "capped", "limits": {"concurrency": CAPPED_CONCURRENCY}},
            {"name": "metered", "limits": {"requestsPerMinute": METERED_PER_MINUTE}},
        ],
    }


def draw(rng: random.Random, number: int) -> Request:
    (tenant,) = rng.choices(list(TENANTS), list(TENANTS.values()))
    objective = {"search": "interactive", "flood": "batch"}.get(tenant, "standard")
    model = "code" if rng.random() < 0.35 else "chat"
    prompt = f"{tenant} asks. " * rng.randrange(1, 200) + rng.randbytes(8).hex()
    tokens = 100 if rng.random() < 0.02 else rng.randrange(1, 14)
    return in_any_form(Request(tenant, number, model, objective, prompt, tokens), rng, leaving=0.05)


def actors_for(args: Json) -> Counter[str]:
    """Return how many actors of each kind a healthy app has."""
    engines = sum(model["replicas"] for model in args["models"])
    return +Counter(Router=1, Fleet=1, keeper=1, Gateway=args["gateways"], replica=engines)


def census_for(args: Json) -> Counter[str]:
    """Return what `LocalCluster.census` should count for a healthy app."""
    actors = actors_for(args)
    held = Counter({f"{kind} actors": count for kind, count in actors.items()})
    held["placement groups"] = held["replica processes"] = actors["replica"]
    held["engine processes"] = 2 * actors["replica"]
    held["Serve replica processes"] = actors["Router"] + actors["Fleet"] + actors["Gateway"]
    return held
