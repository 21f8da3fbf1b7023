"""Carries a request to an engine, and the answer back."""
