import logging


def log_to_console() -> None:
    """Ray forwards an actor's stderr to `serve run`, whatever level Serve's own log is set to."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("sluice: %(message)s"))
    logger = logging.getLogger("sluice")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
