"""Autoscaling policies side by side, in the simulator. docs/benchmarks.md has the method."""
