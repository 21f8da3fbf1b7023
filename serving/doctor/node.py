"""Chooses the checks for one node, from what the config could run there."""

import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from serving.config.file import LOOPBACK, AppFile
from serving.config.model import Model
from serving.config.role import Bundle, Device, Role, stage_of
from serving.config.root import Config
from serving.doctor import machine, models
from serving.doctor.findings import Finding, fault, ok, warning
from serving.doctor.gpus import check_gpus
from serving.replica.nvidia_smi import DriverError, list_gpus


@dataclass(frozen=True)
class Node:
    """A node as Ray knows it. On a machine with no cluster yet, only its GPUs are known."""

    head: bool = True
    gpus: float | None = None
    labels: Mapping[str, str] | None = None

    def fits(self, bundle: Bundle) -> bool:
        labelled = self.labels is None or set(bundle.labels) <= set(self.labels.items())
        return labelled and bundle.gpus <= (self.gpus or 0)


@dataclass(frozen=True)
class Task:
    """What to check on every node."""

    file: AppFile | None
    sluice_version: str | None  # where the command runs
    running: bool  # whether the app is up, and so holds its port and GPUs

    def device_here(self) -> Device | None:
        """Return the config's device, as it would be decided if this machine were the head."""
        return self.file.config.resolve_device() if self.file else None


def check_this_machine(task: Task) -> Iterator[Finding]:
    """Check this machine, as the only node of the cluster that `sluice serve` would start."""
    yield from check_node(task, Node(), task.device_here())


def check_node(task: Task, node: Node, device: Device | None) -> Iterator[Finding]:
    """Check the machine that this runs on. `device` is the config's, as the head decides it."""
    yield from machine.check_ray(task.sluice_version)
    alone = node.gpus is None
    try:
        gpus = list_gpus()
        yield from check_gpus(gpus, node.gpus, idle=not task.running)
    except DriverError as error:
        gpus = []
        remedy = "Reinstall NVIDIA's driver, or reboot if it has just been upgraded."
        yield fault("driver", f"nvidia-smi fails: {error}", remedy)
    if alone:
        node = replace(node, gpus=len(gpus))

    config = task.file.config if task.file else None
    # On a lone machine, a role that lacks GPUs is still checked, so that one run shows every fault.
    roles = [
        (model, role)
        for model, role in _launched(config)
        if device and (alone or any(map(node.fits, role.bundles(device))))
    ]
    if alone and config and device:
        yield from check_room(config, device, [node], can_grow=False)
    on_vllm = [role for _, role in roles if role.kind == "vllm" and not role.runtime_env]
    split = any(stage_of(role.name) != "whole" for role in on_vllm)
    yield from machine.check_vllm(device if on_vllm else None, split)
    yield from machine.check_open_files()
    yield from machine.check_engine_ports()
    yield from machine.check_rays_folder()
    if on_vllm and sys.platform == "linux":
        yield from machine.check_shared_memory()
    if node.head and task.file:
        yield from _check_head(task.file, task.running, alone)
    yield from dict.fromkeys(found for each in roles for found in models.check_role(*each))


def _check_head(file: AppFile, running: bool, alone: bool) -> Iterator[Finding]:
    if running:
        yield ok("ports", f"Sluice answers at {file.url}")
    elif why := machine.why_port_is_closed(file.host or LOOPBACK, file.port):
        # On a cluster, Serve itself may hold the port for other apps.
        yield (fault if alone else warning)("ports", why, "Free it, or change http_options.")
    else:
        yield ok("ports", f"port {file.port} is free")
    yield from machine.check_state_folder(Path(file.config.state_dir).expanduser() / file.name)
    for model in file.config.models:
        yield from models.check_endpoints(model)


def check_room(
    config: Config, device: Device, nodes: Collection[Node], can_grow: bool
) -> Iterator[Finding]:
    """Check that some node could hold each engine, and that there are GPUs for every replica."""
    report = warning if can_grow else fault
    remedy = (
        "Add such a node, unless Ray's autoscaler will."
        if can_grow
        else "Ask for fewer GPUs, or check a cluster that has them with --address."
    )
    needed = 0.0
    fit = True
    for model, role in _launched(config):
        bundles = role.bundles(device)
        replicas = model.replica_range.least * role.replica_range.least
        needed += replicas * sum(bundle.gpus for bundle in bundles)
        for bundle in dict.fromkeys(bundles):
            if not any(node.fits(bundle) for node in nodes):
                fit = False
                needs = [
                    f"{bundle.gpus:g} GPU{'s' * (bundle.gpus != 1)}",
                    *(f"{k}={v}" for k, v in bundle.labels),
                ]
                text = f"{model.name}: no node has {', '.join(needs)} for its role {role.name}"
                yield report("GPUs", text, remedy)
    total = sum(node.gpus or 0 for node in nodes)
    if fit and needed:
        text = f"the models need at least {needed:g} of {total:g} GPUs"
        yield report("GPUs", text, remedy) if needed > total else ok("GPUs", text)


def _launched(config: Config | None) -> list[tuple[Model, Role]]:
    launched = [model for model in config.models if not model.endpoints] if config else []
    return [(model, role) for model in launched for role in model.roles]
