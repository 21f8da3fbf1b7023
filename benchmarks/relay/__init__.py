"""Measures what Sluice's relay costs, beside its peers. benchmarks/README.md gives the method.

`compare` starts each of the `systems` in front of a fake `engine`, and runs the loads in `rows`
through it. `load` sends the requests, `meter` reads CPU and memory, and `report` makes the tables.
`checks` is a separate command, which tries Sluice alone at its limits.
"""
