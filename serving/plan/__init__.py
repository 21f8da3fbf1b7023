"""What the fleet should do next, as a pure function of its records; see `planner`."""
