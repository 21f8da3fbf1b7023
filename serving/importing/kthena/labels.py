"""Which roles a ModelServer's selectors would find."""

from serving.importing.fields import Field
from serving.importing.manifests import Manifests, name_of

PREFIX = "modelserving.volcano.sh/"


def selected_roles(serving: Field, selector: dict[str, str]) -> list[str]:
    found = []
    for role in serving["spec"]["template"]["roles"].items():
        own = {"name": name_of(serving), "role": role["name"].text(), "entry": "true"}
        written = role["entryTemplate"]["metadata"]["labels"].entries()
        labels = {PREFIX + key: value for key, value in own.items()}
        if selector.items() <= (labels | {key: str(v.value) for key, v in written}).items():
            found.append(own["role"])
    return found


def role_names(serving: Field, manifests: Manifests) -> dict[str, str]:
    """Each role's name in Sluice, where only `prefill` and `decode` split a request."""
    names = {name: name for name in selected_roles(serving, {})}
    for server in manifests["ModelServer"]:
        selector = server["spec"]["workloadSelector"]
        for stage in ("prefill", "decode"):
            if labels := selector["pdGroup"][f"{stage}Labels"]:
                roles = selected_roles(serving, selector["matchLabels"].labels() | labels.labels())
                if len(roles) == 1 and roles != [stage]:
                    names[roles[0]] = stage
                    labels.change(f"the role {roles[0]} is renamed {stage}")
    return names
