"""AutoscalingPolicy, with its target in it or in an older AutoscalingPolicyBinding."""

from collections.abc import Iterator

from policies.units import format_duration
from serving.importing.draft import Draft, Json, policy
from serving.importing.fields import Field
from serving.importing.kthena.labels import role_names
from serving.importing.manifests import Manifests, name_of

STABILIZATION = 300.0

_METRICS = {
    "num_requests_waiting": "queued",  # Sluice keeps in its own queues what would wait in vLLM
    "num_requests_running": "running",
    "gpu_cache_usage_perc": "kv-usage",
    "kv_cache_usage_perc": "kv-usage",
}


def translate_autoscaling(manifests: Manifests, draft: Draft) -> None:
    for each in manifests["AutoscalingPolicy"]:
        bindings = [binding["spec"] for binding in manifests["AutoscalingPolicyBinding"]]
        bound = [spec for spec in bindings if spec["policyRef"]["name"].text() == name_of(each)]
        targets = [target for spec in (each["spec"], *bound) for target in _targets(spec)]
        if not targets:
            each.leave("it has no target in these files")
        for limits, target, role in targets:
            if scaled := _find(target, role, manifests, draft):
                _scale(scaled, limits, target, each["spec"])
            else:
                limits.leave("its target is not a ModelServing or a role in these files")


def _targets(spec: Field) -> Iterator[tuple[Field, Field, str]]:
    """Each one's limits, where its `targetRef` is, and its role if it is one."""
    several, split = spec["heterogeneousTarget"], spec["disaggregatedTarget"]
    if several:
        several.change("each model scales on its own load; none is preferred for its cost")
    for limits in filter(None, (spec["homogeneousTarget"], *several["params"].items())):
        yield limits, limits["target"], limits["target"]["subTargets"]["name"].text("")
    roles = split["roles"]
    if isinstance(roles.value, list):
        yield from ((role, split, role["name"].text()) for role in roles.items())
    else:
        yield from ((role, split, name) for name, role in roles.entries())


def _find(target: Field, role: str, manifests: Manifests, draft: Draft) -> Json | None:
    target["targetRef"].take(), target["subTargets"].take()
    if not (serving := manifests.named("ModelServing", target["targetRef"]["name"].text())):
        return None
    model, name = draft.models[name_of(serving)], role_names(serving, manifests).get(role)
    return next((each for each in model["roles"] if each["name"] == name), None) if role else model


def _scale(scaled: Json, limits: Field, target: Field, spec: Field) -> None:
    least, most = limits["minReplicas"].integer(0), limits["maxReplicas"].integer()
    if "autoscaling" in scaled:
        limits.fail("another policy scales the same target")
    delay = spec["behavior"]["scaleDown"]["stabilizationWindow"].duration(STABILIZATION)
    settings: Json = {"minReplicas": least, "maxReplicas": most}
    settings["scaleDownDelay"] = format_duration(delay)
    written = limits["metrics"] or spec["metrics"]
    sources = limits["metricSources"] or target["metricSources"]
    if metrics := list(_metrics(written, sources)):
        parameters: Json = {"metrics": metrics}
        parameters["tolerancePercent"] = spec["tolerancePercent"].integer(10)
        if wait := spec["behavior"]["scaleUp"]["stablePolicy"]["stabilizationWindow"].duration(0):
            parameters["scaleUpDelay"] = format_duration(wait)
        settings["scalingPolicy"] = policy("target-metric", **parameters)
    else:
        spec["tolerancePercent"].leave("the default policy has its own")
        written.change("with no metric left, Sluice scales on the work that is offered")
    if not least <= scaled["replicas"] <= most:
        del scaled["replicas"]
        limits.change("replicas is outside these limits, so it starts at minReplicas")
    scaled["autoscaling"] = settings


def _metrics(metrics: Field, sources: Field) -> Iterator[Json]:
    for metric in metrics.items():
        written = (metric["name"] or metric["metricName"]).text()
        name = sources[written]["pod"]["name"].text(written)
        sources[written].leave("the router has these figures itself")
        if ours := _METRICS.get(name.rpartition(":")[2]):
            metric.change(
                f"it becomes {ours}, a mean over 30 s, with a target for each role replica"
            )
            yield {"name": ours, "targetValue": metric["targetValue"].amount()}
        else:
            metric.leave(f"Sluice cannot scale on {name}")
