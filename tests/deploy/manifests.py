"""The resources in deploy/rayservice.yaml."""

from pathlib import Path

import yaml

RESOURCES = list(
    yaml.safe_load_all((Path(__file__).parents[2] / "deploy/rayservice.yaml").read_text())
)


def of_kind(kind):
    return [each for each in RESOURCES if each["kind"] == kind]


def env_of(group):
    """Return the variables that a group of pods writes out for Ray's container."""
    env = group["template"]["spec"]["containers"][0]["env"]
    return {each["name"]: each["value"] for each in env if "value" in each}


[RAY_SERVICE] = of_kind("RayService")
