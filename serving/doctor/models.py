"""Checks that this machine can get what its engines load, and reach the config's endpoints."""

import contextlib
import http.client
import json
import os
import shutil
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub import try_to_load_from_cache as find_in_cache

from router.config.secrets import read_value
from serving.config.model import Model
from serving.config.role import Role
from serving.doctor.findings import Finding, fault, ok, warning
from serving.doctor.machine import check_folder

TIMEOUT = 15  # seconds, for one answer from the Hub or an endpoint

_CHECK = "models"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
_SET_TOKEN = "give the role a token: env: {HF_TOKEN: {fromEnv: HF_TOKEN}}"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # as the Router has none


def check_role(model: Model, role: Role) -> Iterator[Finding]:
    """Check a role's secrets, and its command or its weights and adapters."""
    env = dict(os.environ)
    for name, value in role.env.items():
        try:
            env[name] = read_value(value)
        except (LookupError, OSError, ValueError) as error:
            text = f"{model.name}: {name} cannot be read: {error}"
            yield fault(_CHECK, text, "Provide it on this node, before Ray starts there.")
            return
    if role.command:
        yield _check_command(model, role, role.command[0], env)
    elif role.kind == "vllm" and model.model:
        revision = role.engine_args.get("revision")
        weights = _Source(model.name, model.model, "config.json", env, revision)
        yield from weights.check()
        for adapter in model.adapters:
            yield from _Source(adapter.name, adapter.source, "adapter_config.json", env).check()


def _check_command(model: Model, role: Role, program: str, env: Mapping[str, str]) -> Finding:
    path = f"{Path(sys.executable).parent}{os.pathsep}{env.get('PATH', os.defpath)}"
    if found := shutil.which(program, path=path):
        return ok(_CHECK, f"{model.name}: its command is {found}")
    report = warning if role.runtime_env else fault  # a runtime environment may bring it
    return report(_CHECK, f"{model.name}: there is no program {program}", "Install it here.")


class _Source:
    """A model or an adapter, which is a path or a name on the Hub. `marker` is a file it has."""

    def __init__(
        self, name: str, source: str, marker: str, env: Mapping[str, str], revision: object = None
    ) -> None:
        self._label = f"{name}: {source}"
        self._source = source
        self._marker = marker
        self._revision = str(revision) if revision else None
        self._token = env.get("HF_TOKEN")
        self._hub = env.get("HF_ENDPOINT") or constants.ENDPOINT
        self._offline = env.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES
        in_home = env.get("HF_HOME") and Path(env["HF_HOME"], "hub")
        self._cache = Path(
            env.get("HF_HUB_CACHE") or in_home or constants.HF_HUB_CACHE
        ).expanduser()

    def check(self) -> Iterator[Finding]:
        path = Path(self._source)
        if "://" in self._source:
            yield warning(_CHECK, f"{self._label} is not checked", "Try it with --smoke.")
        elif os.access(path, os.F_OK) or self._source.startswith(("/", ".", "~")):
            yield self._check_path(path)
        elif self._is_cached():
            yield ok(_CHECK, f"{self._label} is in {self._cache}")
        elif self._offline:
            text = f"{self._label} is not in {self._cache}, and HF_HUB_OFFLINE is set"
            yield fault(_CHECK, text, f"Run `hf download {self._source}` with the Hub in reach.")
        else:
            yield from self._check_hub()

    def _check_path(self, path: Path) -> Finding:
        if not os.access(path, os.R_OK):
            remedy = "Mount or copy it to this whole path, on every node that may run it."
            return fault(_CHECK, f"{self._label} is not there, or cannot be read", remedy)
        if path.is_dir() and not _has_weights(path):
            return fault(_CHECK, f"{self._label} has no weights", "Name the folder that has them.")
        return ok(_CHECK, f"{self._label} is on this node")

    def _is_cached(self) -> bool:
        with contextlib.suppress(errors.HFValidationError):
            found = find_in_cache(self._source, self._marker, self._cache, self._revision)
            return isinstance(found, str) and _has_weights(Path(found).parent)
        return False

    def _check_hub(self) -> Iterator[Finding]:
        # For its usage reports the client asks huggingface.co, whichever mirror the role names.
        constants.HF_HUB_DISABLE_TELEMETRY = True
        try:
            url = hf_hub_url(
                self._source, self._marker, revision=self._revision, endpoint=self._hub
            )
            with contextlib.suppress(errors.EntryNotFoundError):  # as with Mistral's own format
                get_hf_file_metadata(url, token=self._token, timeout=TIMEOUT, endpoint=self._hub)
        except errors.GatedRepoError:
            remedy = f"Accept its terms on the Hub, and {_SET_TOKEN}"
            yield fault(_CHECK, f"{self._label} is gated", remedy)
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            remedy = f"Check its name. If it is private, {_SET_TOKEN}"
            yield fault(_CHECK, f"{self._label} is not found on the Hub, or as a path", remedy)
        except errors.RevisionNotFoundError:
            text = f"{self._label} has no revision {self._revision}"
            yield fault(_CHECK, text, "Correct engineArgs.revision.")
        except Exception as error:  # the Hub's HTTP client has errors of its own
            why = _first_line(error)
            why = "HF_TOKEN cannot be sent in a header" if "Bearer" in why else why
            text = f"{self._label} cannot be fetched from {self._hub}: {why}"
            yield fault(
                _CHECK, text, f"Let this node reach it, or copy the files to {self._cache}."
            )
        else:
            yield ok(_CHECK, f"{self._label} can be downloaded")
            remedy = "Make room, or set HF_HOME to a larger disk."
            yield from check_folder(self._source, self._cache, self._size(), remedy)

    def _size(self) -> int:
        """Return the bytes of weights that would be downloaded, or 0 if the Hub does not say."""
        with contextlib.suppress(Exception):  # a mirror may serve only the files
            info = HfApi(self._hub, self._token).model_info(
                self._source, revision=self._revision, files_metadata=True, timeout=TIMEOUT
            )
            files = [file for file in info.siblings or () if "/" not in file.rfilename]
            sizes = (sum(f.size or 0 for f in files if f.rfilename.endswith(k)) for k in _WEIGHTS)
            return next(filter(None, sizes), 0)  # only one format is fetched
        return 0


def _has_weights(folder: Path) -> bool:
    return any(file.suffix in _WEIGHTS and file.exists() for file in folder.iterdir())


def check_endpoints(model: Model) -> Iterator[Finding]:
    """Check that each of a model's endpoints takes Sluice's key, and lists the model."""
    try:
        key = model.api_key and read_value(model.api_key)
    except (LookupError, OSError, ValueError) as error:
        text = f"{model.name}: apiKey cannot be read: {error}"
        yield fault(_CHECK, text, "Provide it on the head node, before Ray starts there.")
        return
    for url in model.endpoints or ():
        yield _check_endpoint(f"{model.name}: {url}", url, model.served_name, key or None)


def _check_endpoint(label: str, url: str, name: str, key: str | None) -> Finding:
    request = urllib.request.Request(f"{url}/v1/models")
    if key:
        request.add_unredirected_header("authorization", f"Bearer {key}")
    try:
        with _NO_PROXY.open(request, timeout=TIMEOUT) as response:
            listed = [str(each["id"]) for each in json.load(response)["data"]]
    except urllib.error.HTTPError as error:
        if error.code in (401, 403):
            return fault(_CHECK, f"{label} answers {error.code}", "Give the model a valid apiKey.")
        return warning(_CHECK, f"{label}/v1/models answers {error.code}", "Check the address.")
    except (OSError, http.client.HTTPException) as error:
        text = f"{label} cannot be reached: {getattr(error, 'reason', error)}"
        return fault(_CHECK, text, "Start that server, or correct its address.")
    except (ValueError, LookupError, TypeError):
        return warning(_CHECK, f"{label} gives no list of models", "Check the address and apiKey.")
    if name not in listed:
        text = f"{label} does not list {name}, but {', '.join(listed[:10]) or 'nothing'}"
        return fault(_CHECK, text, "Set `model` to the name that it lists.")
    return ok(_CHECK, f"{label} serves {name}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
