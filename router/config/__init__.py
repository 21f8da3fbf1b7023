"""The part of the config that the router reads: routing, bounds, keys and secrets."""
