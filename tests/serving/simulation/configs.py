"""Small configs for the simulator's tests."""

from serving.config.file import parse_args

NO_GATE = {"pluginRef": "none"}


def limit(concurrency):
    """Return a saturation controller that lets a replica run this many requests."""
    return {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": concurrency}}


def args(gate=None, replicas=1, engine=(), model=(), objectives=(), tenants=(), **flow_control):
    """Return an app's args, with one simulated model named chat. `gate` decides saturation."""
    roles = [{"engine": "simulated", "engineArgs": dict(engine)}]
    return {
        "models": [{"name": "chat", "replicas": replicas, "roles": roles} | dict(model)],
        "flowControl": {"saturationController": gate} | flow_control,
        "objectives": list(objectives),
        "tenants": list(tenants),
    }


def config(*arguments, **settings):
    """Return the parsed config of `args`."""
    return parse_args(args(*arguments, **settings))
