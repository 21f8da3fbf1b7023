"""The config: one model of it for the app, the admin routes and the CLI."""
