"""Metrics, status, explanations and the live page. They read snapshots and decide nothing."""
