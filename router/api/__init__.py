"""The ways in: HTTP routes and the Ray handle."""
