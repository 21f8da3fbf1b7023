"""Files in; a Serve config and notes on what differs out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from serving.config.file import IMPORT_PATHS, ConfigError, parse_args
from serving.importing import epp, kthena
from serving.importing.source import Draft, Json, Manifests, Note, composed


@dataclass(frozen=True)
class Choices:
    """What the files cannot say."""

    model: str | None = None
    endpoints: Sequence[str] = ()
    pool: str | None = None
    picker_config: str | None = None


def translate(paths: Sequence[Path], choices: Choices) -> tuple[Json, list[Note]]:
    manifests, draft = Manifests(dict.fromkeys(paths)), Draft()
    _add_models(manifests, draft, choices)
    kthena.translate_autoscaling(manifests, draft)
    kthena.translate_routes(manifests, draft)
    epp.translate_pool(manifests, draft, choices.pool)
    epp.translate_picker_config(manifests, draft, choices.picker_config)
    try:
        parse_args(args := draft.args())
    except ConfigError as error:
        raise ConfigError(*(f"Sluice cannot run this: {p}" for p in error.problems)) from None
    app = {"name": "sluice", "route_prefix": "/", "import_path": IMPORT_PATHS[0], "args": args}
    document = {"http_options": {"host": "127.0.0.1", "port": 8000}, "applications": [app]}
    return document, list(manifests.notes())


def _add_models(manifests: Manifests, draft: Draft, choices: Choices) -> None:
    if manifests["ModelServing"]:
        if choices.model or choices.endpoints:
            raise ConfigError(
                "--model and --endpoint cannot go with a ModelServing, which says both"
            )
        kthena.translate_model_servings(manifests, draft)
    elif not (name := composed(choices.model or "")):
        raise ConfigError(
            "no file has a ModelServing, so say what to serve: --model NAME for Sluice to launch "
            "it on vLLM, and --endpoint URL as well for servers that already run it"
        )
    else:
        draft.endpoints = list(choices.endpoints)
        way = {"endpoints": list(draft.endpoints)} if draft.endpoints else {"model": name}
        draft.models[name] = {"name": name, **way}
