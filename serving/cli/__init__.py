"""The `sluice` command. Nothing here imports Ray."""
