"""What `sluice doctor` checks on a machine, or on each node of a cluster."""
