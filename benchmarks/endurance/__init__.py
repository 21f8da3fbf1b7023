"""The fault run and the soak. See docs/reliability.md."""
