from serving.plugins.interface import HookRequest, LaunchPlugin

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


class KvConnector(LaunchPlugin):
    """Joins prefill to decode with vLLM's NIXL connector, unless the role names another."""

    def on_create(self, request: HookRequest) -> None:
        launch = request.launch
        launch.env.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", request.address)
        launch.env.setdefault("VLLM_NIXL_SIDE_CHANNEL_PORT", "{side_channel_port}")
        given = launch.engine_args.get("kv-transfer-config", {})
        if request.engine != "command" and isinstance(given, dict):
            connector = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[request.role]}
            launch.engine_args["kv-transfer-config"] = connector | given
