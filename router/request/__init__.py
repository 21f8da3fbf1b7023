"""Parses a request and decides whether its caller may make it. Nothing here reaches an engine."""
