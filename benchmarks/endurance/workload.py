"""The fault run's app: its config, its traffic, and what it should hold when at rest."""

import copy
import random
from collections import Counter

from benchmarks.endurance.app import App, processes_of
from benchmarks.endurance.load import in_any_form
from benchmarks.endurance.verdicts import Json, Request

ENGINE_CONCURRENCY = 4  # on each engine of `code`. `chat` has the default gate
CAPPED_CONCURRENCY = 3  # the limit of the tenant `capped`
METERED_PER_MINUTE = 60  # the limit of the tenant `metered`
TENANTS = {"search": 40, "flood": 40, "ads": 10, "capped": 6, "metered": 4}  # % of the traffic
MODELS = {"chat": 50, "code": 30, "split": 10, "wide": 10}  # likewise
# Of every so many requests, the first few go in part to `elastic`, which is idle in between.
BURST_EVERY, BURST_LENGTH = 3000, 400
LONG_ANSWER_TOKENS = 1500  # 30 s, which outlasts `shutdownTimeout`


def args_for(app: App, gateways: int, routers: int) -> Json:
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": ENGINE_CONCURRENCY}}
    gpu = {"gpus": 1}
    plain = [app.role(gpu)]
    split = [app.role(gpu, name="prefill"), app.role(gpu, name="decode")]
    to_zero = {"minReplicas": 0, "maxReplicas": 2, "scaleDownDelay": "3s"}
    models: list[Json] = [
        {"name": "chat", "replicas": 2, "roles": plain},
        {
            "name": "code",
            "replicas": 2,
            "roles": plain,
            "flowControl": {"saturationController": gate},
        },
        {"name": "split", "replicas": 1, "roles": split},
        {"name": "wide", "replicas": 1, "roles": [app.role(gpu, workers=1)]},
        {"name": "elastic", "autoscaling": to_zero, "roles": plain},
    ]
    return {
        **({"gateways": gateways} if gateways > 1 else {}),
        **({"routers": routers} if routers > 1 else {}),
        "models": [copy.deepcopy(model) | {"stallTimeout": 6} for model in models],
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
    (model,) = rng.choices(list(MODELS), list(MODELS.values()))
    if number % BURST_EVERY < BURST_LENGTH and rng.random() < 0.3:
        model = "elastic"
    prompt = f"{tenant} asks. " * rng.randrange(1, 200) + rng.randbytes(8).hex()
    tokens = 100 if rng.random() < 0.02 else rng.randrange(1, 14)
    return in_any_form(Request(tenant, number, model, objective, prompt, tokens), rng, leaving=0.05)


def long_answer(number: int) -> Request:
    """Return a request for a long answer that could not be continued if it were cut."""
    return Request(
        "long", number, "chat", "interactive", "Go on.", LONG_ANSWER_TOKENS, resumable=False
    )


def actors_for(args: Json, processes: int) -> Counter[str]:
    """Return how many actors of each kind a healthy app has, with this many entries and workers."""
    several = Counter(Router=args.get("routers", 1), Gateway=args.get("gateways", 1))
    return several + Counter(Fleet=1, Batches=1, keeper=1, replica=processes)


def census_for(args: Json) -> Counter[str]:
    """Return what `LocalCluster.census` should count for a healthy app that has long been idle."""
    models = args["models"]
    actors = actors_for(args, sum(map(processes_of, models)))
    held = Counter({f"{kind} actors": count for kind, count in actors.items()})
    held["placement groups"] = sum(m.get("replicas", 0) * len(m["roles"]) for m in models)
    held["replica processes"] = actors["replica"]
    held["engine processes"] = 2 * actors["replica"]
    held["Serve replica processes"] = actors.total() - actors["keeper"] - actors["replica"]
    return held
