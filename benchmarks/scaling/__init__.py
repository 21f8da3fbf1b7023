"""Autoscaling policies side by side, in the simulator. docs/autoscaling.md has the method."""
