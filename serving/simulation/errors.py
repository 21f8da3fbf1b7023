from serving.config.file import ConfigError


class SimulationError(ConfigError):
    """The config, the workload or an option cannot be simulated as it is."""
