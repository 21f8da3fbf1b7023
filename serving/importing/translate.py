"""Runs an import: reads the files, translates each kind of resource, and checks the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving.config.file import IMPORT_PATHS, ConfigError, parse_args, read_documents
from serving.importing import epp, kthena
from serving.importing.draft import Draft, Json
from serving.importing.source import Manifests, Note, normalized


@dataclass(frozen=True)
class Choices:
    """The options of `sluice import`, which settle what the files leave open."""

    model: str | None = None
    endpoints: Sequence[str] = ()
    pool: str | None = None
    picker_config: str | None = None


def translate(
    paths: Sequence[Path], choices: Choices, read: Callable[[Path], list[Any]] = read_documents
) -> tuple[Json, list[Note]]:
    """Return a Serve config for these files, and notes on all that it changes or leaves out."""
    manifests = Manifests(dict.fromkeys(paths), read)  # a file that is named twice is read once
    draft = Draft()
    _add_models(manifests, draft, choices)
    kthena.translate_autoscaling(manifests, draft)
    kthena.translate_routes(manifests, draft)
    epp.translate_pool(manifests, draft, choices.pool)
    epp.translate_picker_config(manifests, draft, choices.picker_config)
    args = draft.args()
    try:
        parse_args(args)
    except ConfigError as error:
        raise ConfigError(*(f"Sluice cannot run this: {p}" for p in error.problems)) from None
    app = {"name": "sluice", "route_prefix": "/", "import_path": IMPORT_PATHS[0], "args": args}
    document = {"http_options": {"host": "127.0.0.1", "port": 8000}, "applications": [app]}
    return document, list(manifests.notes())


def _add_models(manifests: Manifests, draft: Draft, choices: Choices) -> None:
    """Add a model for each ModelServing or, if there is none, the one that `--model` names."""
    if manifests["ModelServing"]:
        if choices.model or choices.endpoints:
            raise ConfigError(
                "--model and --endpoint cannot go with a ModelServing, which says both"
            )
        kthena.translate_model_servings(manifests, draft)
        return
    name = normalized(choices.model or "")
    if not name:
        raise ConfigError(
            "no file has a ModelServing, so say what to serve: --model NAME for Sluice to launch "
            "it on vLLM, and --endpoint URL as well for servers that already run it"
        )
    draft.endpoints = list(choices.endpoints)
    if draft.endpoints:
        draft.models[name] = {"name": name, "endpoints": list(draft.endpoints)}
    else:
        draft.models[name] = {"name": name, "model": name}
