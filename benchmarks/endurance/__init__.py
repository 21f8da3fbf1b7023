"""Two long tests on a real Ray cluster: the fault run and the soak. See benchmarks/README.md."""
