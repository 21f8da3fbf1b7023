"""ModelRoute and ModelServer: aliases."""

from serving.importing.draft import Draft
from serving.importing.fields import Field
from serving.importing.kthena.labels import PREFIX, selected_roles
from serving.importing.manifests import Manifests, name_of


def translate_routes(manifests: Manifests, draft: Draft) -> None:
    for route in manifests["ModelRoute"]:
        name_of(route)
        spec = route["spec"]
        for adapter in spec["loraAdapters"].items():
            if not draft.resolve(adapter.text(), adapter):
                adapter.leave("no engine here loads it; add it to the model's adapters")
        for rule in spec["rules"].items():
            _add_rule(rule, spec["modelName"].text(""), manifests, draft)


def _add_rule(rule: Field, name: str, manifests: Manifests, draft: Draft) -> None:
    match = rule["modelMatch"]
    rule["name"].take()
    if match["headers"] or match["uri"]:
        return rule.leave("Sluice routes by the model's name alone, not by headers or the path")
    if not (name := match["body"]["model"].text(name)):
        return rule.leave("an adapter's requests go to the model that has it")
    targets = []
    for target in rule["targetModels"].items():
        server = manifests.named("ModelServer", target["modelServerName"].text(""))
        if not (models := _models_of(server, manifests, draft) if server else {}):
            return rule.leave(
                "a target of it is not a ModelServer that selects a model in these files"
            )
        targets.append((models, target["weight"].integer(100)))
    if not any(weight for _, weight in targets):
        rule["targetModels"].fail("needs a target with a weight above 0")
    return draft.add_alias(name, targets, rule)


def _models_of(server: Field, manifests: Manifests, draft: Draft) -> dict[str, int]:
    spec, selector = server["spec"], server["spec"]["workloadSelector"]
    labels, served = selector["matchLabels"].labels(), spec["model"].text("")
    spec["inferenceEngine"].take()
    spec["kvConnector"].leave("Sluice always uses vLLM's kv_transfer_params, as NIXL does")
    if selector["pdGroup"]["groupKey"].text(f"{PREFIX}group-name") != f"{PREFIX}group-name":
        selector["pdGroup"]["groupKey"].leave("prefill and decode pair up within a group")
    servings = [each for each in manifests["ModelServing"] if selected_roles(each, labels)]
    if served in draft.adapters():
        return {served: 1}
    if servings:
        return dict.fromkeys(map(name_of, servings), 1)
    selector.leave("it selects no ModelServing in these files, so the model's name decides")
    return draft.resolve(served, spec["model"]) if served else {}
