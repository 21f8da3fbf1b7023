"""An engine's life, and what joins it to the router: the app, the config root and the CLI."""
