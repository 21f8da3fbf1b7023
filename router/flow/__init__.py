"""The flow core: who goes next, when, and where. No I/O and no clock; see `core`."""
