"""How few GPUs many models need, in the simulator: `python -m benchmarks.sharing`."""
