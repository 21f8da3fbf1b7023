"""Autoscaling policies side by side, in the simulator. benchmarks/README.md has the method."""
