from serving.plugins import HookRequest, LaunchPlugin


class TraceName(LaunchPlugin):
    """Gives each engine its own name in OpenTelemetry traces."""

    team: str

    def on_create(self, request: HookRequest) -> None:
        request.launch.env["OTEL_SERVICE_NAME"] = f"{self.team}/{request.name}"
        request.launch.labels["team"] = self.team
