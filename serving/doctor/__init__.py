"""What `sluice doctor` checks: each machine, and a request down each path of a running app."""
