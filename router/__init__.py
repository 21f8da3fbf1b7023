"""A request's life, from the API through the queues to an engine. Start at `router.router`."""
