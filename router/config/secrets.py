"""A value that is written in the config, or that the config only points to."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from policies.settings import Problem, Settings, Written

# Secrets should come by reference. One that was written out anyway is known by its name.
SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)$|^apiKey$")
HIDDEN = "<hidden>"


class SecretRef(Settings):
    from_env: str | None = None
    """A variable of the node that uses it."""
    from_file: str | None = None
    """A file on that node."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        if ("fromEnv" in written) == ("fromFile" in written):
            yield (), "needs exactly one of fromEnv and fromFile"

    def read(self) -> str:
        if self.from_file is not None:
            return Path(self.from_file).expanduser().read_text(encoding="utf-8-sig").strip()
        if self.from_env is None or self.from_env not in os.environ:
            raise LookupError(f"the environment variable {self.from_env} is not set on this node")
        return os.environ[self.from_env]


def read_value(value: str | SecretRef) -> str:
    return value if isinstance(value, str) else value.read()


def _parse(value: Any) -> str | SecretRef:
    if isinstance(value, Mapping | SecretRef):
        return SecretRef.model_validate(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float):
        return str(value)
    raise ValueError("should be text, {fromEnv: NAME} or {fromFile: PATH}")


def _dump(value: str | SecretRef) -> Any:
    return value if isinstance(value, str) else value.model_dump(exclude_none=True)


EnvValue = Annotated[
    str | SecretRef,
    PlainValidator(_parse, json_schema_input_type=str | float | bool | SecretRef),
    PlainSerializer(_dump),
]
