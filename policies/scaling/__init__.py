"""How many replicas a role should have."""
