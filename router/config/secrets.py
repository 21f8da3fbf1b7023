"""Config values that may be secret, and so may be given by reference to a variable or a file."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from policies.settings import Problem, Settings, Written

# A secret that is written into the config anyway is recognised by its name, and shown as `HIDDEN`.
SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)$|^apiKey$")
HIDDEN = "<hidden>"


class SecretRef(Settings):
    """Where to read a secret, so that the config need not hold it."""

    from_env: str | None = None
    """The name of an environment variable on the node that uses the secret."""
    from_file: str | None = None
    """The path of a file on the node that uses the secret."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        if ("fromEnv" in written) == ("fromFile" in written):
            yield (), "needs exactly one of fromEnv and fromFile"

    def read(self) -> str:
        """Read the secret on this node. Raises LookupError or OSError if it is not there."""
        if self.from_file is not None:
            return Path(self.from_file).expanduser().read_text(encoding="utf-8-sig").strip()
        if self.from_env is None or self.from_env not in os.environ:
            raise LookupError(f"the environment variable {self.from_env} is not set on this node")
        return os.environ[self.from_env]


def read_value(value: str | SecretRef) -> str:
    """Return a value that is written out, or read one that is given by reference."""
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


# The type of a config field that takes either text or a `SecretRef`.
EnvValue = Annotated[
    str | SecretRef,
    PlainValidator(_parse, json_schema_input_type=str | float | bool | SecretRef),
    PlainSerializer(_dump),
]
