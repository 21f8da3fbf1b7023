"""EndpointPickerConfig, in any API version."""

from serving.config.documents import ConfigError
from serving.importing.draft import Draft, Json
from serving.importing.epp.bands import flow_control
from serving.importing.epp.plugins import PLUMBING, Plugins, gate
from serving.importing.fields import Field
from serving.importing.manifests import PICKER_CONFIG, Manifests

_OFF = "EPP's flowControl gate is off, but Sluice always queues: it will use its own defaults"


def translate_picker_config(manifests: Manifests, draft: Draft, chosen: str | None) -> None:
    """Of several, any will do if they all come to the same."""
    configs = manifests[PICKER_CONFIG]
    names = "; ".join(config.source.name for config in configs)
    wanted = [config for config in configs if f"{chosen}:" in config.source.name or not chosen]
    if chosen and not wanted:
        raise ConfigError(f"--picker-config: no file is named {chosen}. There are: {names}")
    for config in configs:
        if config not in wanted:
            config.leave("--picker-config names another")
    results = [_settings(config, draft) for config in wanted]
    if any(result != results[0] for result in results):
        raise ConfigError(f"these differ, so choose one with --picker-config FILE: {names}")
    draft.flow_control = results[0] if results else {}


def _settings(config: Field, draft: Draft) -> Json:
    plugins, section = Plugins(config), config["flowControl"]
    _leave_profiles(config["schedulingProfiles"], plugins)
    settings: Json = {}
    if _flow_control_is_on(config["featureGates"]):
        if section["saturationDetector"]:
            config["saturationDetector"].leave("flowControl.saturationDetector takes its place")
        detector = section["saturationDetector"] or config["saturationDetector"]
        settings = {"saturationController": gate(plugins, detector)}
        settings |= flow_control(section, plugins, draft)
    else:
        config["featureGates"].change(_OFF)
        for unused in (section, config["saturationDetector"]):
            unused.leave("the flowControl gate is off")
    plugins.leave_unused()
    for key in ("data", "dataLayer", "parser", "requestHandler", "metrics"):
        config[key].leave(PLUMBING)
    return settings


def _flow_control_is_on(gates: Field) -> bool:
    on = False
    for each in gates.items():
        name, _, value = each.text().partition("=")
        if name.strip() != "flowControl":
            each.leave(f"{name}: {PLUMBING}")
        elif value.strip().lower() not in ("", "true", "false"):
            each.fail("should be flowControl, flowControl=true or flowControl=false")
        else:
            on = value.strip().lower() != "false"
    return on


def _leave_profiles(profiles: Field, plugins: Plugins) -> None:
    for profile in profiles.items():
        for each in profile["plugins"].items():
            plugins.check(each["pluginRef"])
    profiles.leave("Sluice's least-work picker chooses the replica")
