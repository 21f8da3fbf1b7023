"""The Fleet actor: it owns the live config, and makes Ray follow the plan."""
