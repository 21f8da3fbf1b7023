"""A request's life: the API, the flow core and the relay."""
