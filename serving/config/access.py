"""The rules between `auth`, `tenants` and what they name."""

from collections.abc import Iterator, Mapping

from policies.settings import Problem, Written, entries, suggest


def access_conflicts(written: Written) -> Iterator[Problem]:
    models = [model for _, model in entries(written, "models")]
    objectives = _names("objectives", written, *models)
    served = _names("models", written) | _names("adapters", *models) | _names("aliases", written)
    owners: dict[str, int] = {}
    for index, tenant in entries(written, "tenants"):
        for key, noun, known in (
            ("objectives", "objective", objectives),
            ("models", "model", served),
        ):
            for position, name in _items(tenant, key):
                if name not in known:
                    problem = f"there is no {noun} {name!r}; {suggest(name, known)}"
                    yield ("tenants", index, key, position), problem
        limits = tenant.get("limits")
        for position, own in entries(limits if isinstance(limits, Mapping) else {}, "objectives"):
            if (name := str(own.get("name"))) not in objectives and "name" in own:
                problem = f"there is no objective {name!r}; {suggest(name, objectives)}"
                yield ("tenants", index, "limits", "objectives", position, "name"), problem
        for position, key in _items(tenant, "keys"):
            if (owner := owners.setdefault(key.strip().lower(), index)) != index:
                problem = f"is also a key of tenants[{owner}]; a key decides one tenant"
                yield ("tenants", index, "keys", position), problem
    if owners and written.get("auth") == "none":
        yield ("auth",), "is none, but tenants have keys; remove one or the other"


def _names(key: str, *sections: Written) -> dict[str, None]:
    return {str(item.get("name")): None for each in sections for _, item in entries(each, key)}


def _items(tenant: Written, key: str) -> Iterator[tuple[int, str]]:
    """The well-formed items of a list; its field reports the others."""
    items = tenant.get(key)
    for position, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, str | int | float):
            yield position, str(item)
