"""Decides how many groups and role replicas a model has. No I/O: the simulator runs it too."""
