"""The fault run and the soak. See docs/benchmarks.md."""
