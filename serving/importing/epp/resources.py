"""InferencePool, and the objectives and rewrites that belong to it."""

from collections.abc import Iterator

from policies.settings import suggest
from serving.config.documents import ConfigError
from serving.importing.draft import Draft
from serving.importing.fields import Field
from serving.importing.manifests import Manifests, name_of

_CRITICALITY = {"Standard": 0, "Critical": 1, "Sheddable": -1}


def translate_pool(manifests: Manifests, draft: Draft, pool: str | None) -> None:
    pool = _choose_pool(manifests, pool)
    draft.objectives = objectives(manifests, pool)
    rewrites = _of_pool(manifests, "InferenceModelRewrite", pool)
    for rewrite in sorted(rewrites, key=lambda r: r["metadata"]["creationTimestamp"].text("~")):
        for rule in rewrite["spec"]["rules"].items():
            _add_rule(rule, draft)
    for model in _of_pool(manifests, "InferenceModel", pool):
        spec, name = model["spec"], model["spec"]["modelName"].text()
        draft.objectives[name] = _CRITICALITY[spec["criticality"].one_of(*_CRITICALITY)]
        spec["criticality"].change(
            f"it is the objective {name}, which a request must name in a header"
        )
        if spec["targetModels"].items():
            _add_targets([name], spec["targetModels"], "name", draft)


def objectives(manifests: Manifests, pool: str | None) -> dict[str, int]:
    found: dict[str, int] = {}
    for objective in _of_pool(manifests, "InferenceObjective", pool):
        priority = objective["spec"]["priority"].integer(0)
        if found.setdefault(name_of(objective), priority) != priority:
            objective.fail("another of this name has a different priority; choose with --pool")
    return found


def _choose_pool(manifests: Manifests, chosen: str | None) -> str | None:
    names = [name_of(pool) for pool in manifests["InferencePool"]]
    if len(set(names)) > 1 and not chosen:
        raise ConfigError(f"there are several pools, so choose one with --pool: {', '.join(names)}")
    if chosen and names and chosen not in names:
        raise ConfigError(f"--pool: there is no pool {chosen!r}; {suggest(chosen, names)}")
    for pool in manifests["InferencePool"]:
        pool["spec"].leave("Sluice selects no pods: it launches engines, or is given --endpoint")
    return chosen or next(iter(names), None)


def _of_pool(manifests: Manifests, kind: str, pool: str | None) -> Iterator[Field]:
    """With no pool to go by, all of them."""
    known, seen = manifests.named("InferencePool", pool or ""), set[str]()
    for resource in manifests[kind]:
        name_of(resource)
        spec, namespace = resource["spec"], resource["metadata"]["namespace"].text("")
        refs = [ref for ref in (spec["poolRef"], *spec["poolRefs"].items()) if ref.take()]
        names = {ref["name"].text() for ref in refs}
        selected = _selects(spec["poolSelector"], known)
        elsewhere = (
            known and namespace and known["metadata"]["namespace"].text(namespace) != namespace
        )
        if pool and (elsewhere or not (pool in names or selected)):
            resource.leave(f"it is not for the pool {pool}")
            continue
        if not pool and seen and not seen & names:
            spec.change("it is for another pool than the last, but all apply; --pool chooses one")
        seen |= names
        yield resource


def _selects(selector: Field, pool: Field | None) -> bool:
    if not (selector.take() and pool):
        return bool(selector)
    labels = pool["metadata"]["labels"].labels()
    expressions = all(_holds(each, labels) for each in selector["matchExpressions"].items())
    return expressions and selector["matchLabels"].labels().items() <= labels.items()


def _holds(expression: Field, labels: dict[str, str]) -> bool:
    value = labels.get(expression["key"].text())
    listed = value in [each.text() for each in expression["values"].items()]
    by_operator = {"In": listed, "NotIn": not listed}
    by_operator |= {"Exists": value is not None, "DoesNotExist": value is None}
    return by_operator[expression["operator"].one_of(*by_operator)]


def _add_rule(rule: Field, draft: Draft) -> None:
    matches = [match["model"] for match in rule["matches"].items()]
    for match in matches:
        match["type"].one_of("Exact")
    if not matches:
        rule.leave("it matches every model, and Sluice answers only to names that it lists")
    else:
        _add_targets(
            [match["value"].text() for match in matches], rule["targets"], "modelRewrite", draft
        )


def _add_targets(names: list[str], targets: Field, key: str, draft: Draft) -> None:
    """With no weights all are even. With some, the others are never drawn."""
    if not targets.items():
        targets.fail("needs at least one target")
    unweighted = int(not any(target["weight"] for target in targets.items()))
    drawn = []
    for target in targets.items():
        if not (models := draft.resolve(served := target[key].text(), target)):
            return targets.leave(f"nothing here serves {served}; add it as a model or an adapter")
        drawn.append((models, target["weight"].integer(unweighted)))
    for name in names:
        draft.add_alias(name, drawn, targets)
    return None
