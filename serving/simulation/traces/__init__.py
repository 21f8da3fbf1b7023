"""Reads a trace file into a workload."""

from serving.simulation.traces.reader import read_trace

__all__ = ["read_trace"]
