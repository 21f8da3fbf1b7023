"""Runs the engines, and joins them to the router: the Serve app, its config and the CLI."""
