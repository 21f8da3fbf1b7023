"""The two ways to call Sluice: its HTTP routes and its Ray handle."""
