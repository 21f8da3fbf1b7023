"""How each recent request went: what it waited on, where it ran, or what refused it."""
