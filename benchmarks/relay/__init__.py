"""What the relay costs, measured beside its peers. See docs/benchmarks.md."""
