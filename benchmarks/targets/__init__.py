"""The default config against its targets and the baselines, in simulation. See `__main__`."""
