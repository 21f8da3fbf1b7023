"""The engines as the router sees them: how to reach each, and whether to trust it."""
