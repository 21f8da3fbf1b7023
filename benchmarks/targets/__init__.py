"""Simulates the default config and some baselines, and compares them with Sluice's targets."""
