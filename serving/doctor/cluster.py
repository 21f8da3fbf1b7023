"""Runs the checks on every node of a Ray cluster, and tries the way from its head to each."""

import logging
import socket
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from router import ray_compat
from serving.config.file import ConfigError
from serving.config.role import Device
from serving.doctor.findings import Finding, fault, ok
from serving.doctor.machine import ENGINE_PORTS
from serving.doctor.node import Node, Task, check_node, check_room
from serving.replica.process import PortBlock

NODE_TIMEOUT = 180  # seconds, for one node's checks
CONNECT_TIMEOUT = 5


class Probe:
    """An actor that checks the node that it is on."""

    def device(self, task: Task) -> Device | None:
        return task.device_here()

    def check(self, task: Task, node: Node, device: Device | None) -> list[Finding]:
        return list(check_node(task, node, device))

    def listen(self, address: str) -> int:
        """Listen where an engine would, until this actor ends, and return the port."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._ports = PortBlock()
        self._listener = socket.create_server((address, self._ports.base), family=family)
        return self._ports.base

    def reach(self, address: str, port: int) -> Finding:
        try:
            socket.create_connection((address, port), CONNECT_TIMEOUT).close()
        except OSError as error:
            remedy = f"Open ports {ENGINE_PORTS} between the cluster's nodes."
            return fault("ports", f"the head cannot reach port {port} here: {error}", remedy)
        return ok("ports", "the head can reach an engine's port here")


def check_cluster(task: Task, address: str) -> Iterator[tuple[str, list[Finding]]]:
    """Yield a name and the findings for each node, the head first, and then for the whole."""
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RayError, RuntimeError, ValueError) as error:
        raise ConfigError(f"cannot join Ray at {address}: {error}") from None
    try:
        yield from _check_nodes(task)
    finally:
        ray.shutdown()


def _check_nodes(task: Task) -> Iterator[tuple[str, list[Finding]]]:
    live = sorted(ray_compat.live_nodes(), key=lambda node: (not _is_head(node), node.address))
    nodes = [Node(_is_head(each), each.resources.get("GPU", 0), each.labels) for each in live]
    probes = [_start_probe(each.id) for each in live]
    head = probes[0]
    try:
        device = ray.get(head.device.remote(task), timeout=NODE_TIMEOUT)
    except RayError as error:
        yield _name(live[0]), [_not_checked(error)]
        return
    checks = [p.check.remote(task, node, device) for p, node in zip(probes, nodes, strict=True)]
    for node, probe, check in zip(live, probes, checks, strict=True):
        findings: list[Finding] = []
        try:
            findings += ray.get(check, timeout=NODE_TIMEOUT)
            if probe is not head:
                reached = head.reach.remote(node.address, probe.listen.remote(node.address))
                findings.append(ray.get(reached, timeout=NODE_TIMEOUT))
        except RayError as error:
            findings.append(_not_checked(error))
        yield _name(node), findings
    if task.file and device:
        yield "The cluster", list(check_room(task.file.config, device, nodes, can_grow=True))


def _start_probe(node_id: str) -> Any:
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(Probe).options(num_cpus=0, scheduling_strategy=there).remote()


def _is_head(node: ray_compat.RayNode) -> bool:
    return ray_compat.ON_THE_HEAD.keys() <= node.resources.keys()


def _name(node: ray_compat.RayNode) -> str:
    return f"{'Head' if _is_head(node) else 'Node'} {node.address} ({node.id[:8]})"


def _not_checked(error: RayError) -> Finding:
    cause = str(error).strip().rpartition("\n")[2]
    remedy = "Check that the node is up, and has this release of Sluice in Ray's environment."
    return fault("Ray", f"the checks could not run here: {cause}", remedy)
