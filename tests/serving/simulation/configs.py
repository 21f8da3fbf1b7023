from serving.config.file import parse_args

NO_GATE = {"pluginRef": "none"}


def limit(concurrency):
    return {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": concurrency}}


def args(gate=None, replicas=1, engine=(), model=(), objectives=(), tenants=(), **flow_control):
    roles = [{"engine": "simulated", "engineArgs": dict(engine)}]
    return {
        "models": [{"name": "chat", "replicas": replicas, "roles": roles} | dict(model)],
        "flowControl": {"saturationController": gate} | flow_control,
        "objectives": list(objectives),
        "tenants": list(tenants),
    }


def config(*arguments, **settings):
    return parse_args(args(*arguments, **settings))
