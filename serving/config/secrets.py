"""Recognises the secrets that are written out in a config or a command, and hides them.

A secret is known by its shape, as a Hub token is, or by its place: after a name such as
`--password`, or in a URL.
"""

import re
from collections.abc import Iterator
from typing import Any

from router.config.secrets import HIDDEN, SECRET_NAME

# These two are matched against a name in lower case, with `_` between its words.
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|authorization|cookie|connection_string"
    r"|(api|access|secret|private)_?keys?(_id)?|(^|_)(keys?|pass|pwd|auth|creds|pat|dsn|sig|hft)"
    r"|signature)(_\d+|_value|_b(ase)?64)?$"
    r"|(^|_)(secret|password|(api|access)_key|(hf|hub|api|auth|access)_token)_"
)
# Switches, names that only say where a secret is, and the tokens of a vocabulary.
_HARMLESS_NAME = re.compile(
    r"^(no|use|enable|disable|skip|require)_|_(file|path|dir|name|url|header|env|ttl)$"
    r"|(^|_)(eos|bos|pad|unk|sep|mask|stop|start|end|first|per|max|image|special)_token$"
)
# No value, a switch's, a variable, the importer's mark for a value that it cannot know, or the path
# of a file that holds the secret.
HARMLESS_VALUE = re.compile(
    r"|(?i:true|false)|0|1|\"?(\$([({].*|[A-Z_\d]+|[a-z_]+)|\0)\"?|/[\w./-]+\.\w+"
)
# The values of Sluice's own `auth` and `keys`, and a flag that follows a switch.
_NO_SECRET = re.compile(r"auto|keys|none|\s*(?i:sha256:[0-9a-f]{64})\s*|--[a-z-]+")

_VALUE = r"""["']?(?:(?i:bearer|basic|token)\s++)?+(?P<value>[^\s"'&;,}]{1,200}+)"""
# NAME=value, "name": "value", ${NAME:-value} and --name value. They may overlap.
_NAMED_VALUE = re.compile(
    r"(?<![\w./-])(?=(?P<name>[\w.-]++)"
    rf"""(?:\\?["']?[ ]*+(?::[-=]|=|:(?![?+/]))[ ]*+\\?|(?P<spaced>[ ]++(?!-))){_VALUE})"""
)
_UNNAMED_SECRETS = [
    re.compile(pattern)
    for pattern in (
        r"://(?!git@)(?:[^\s/:]*+:)?(?P<value>[^\s/]+)@",  # in a URL
        r"""(?<!\S)(?:-u|--user)[ =]["']?[^\s:]++:(?P<value>[^\s"']++)""",  # curl's
        r"""\b(?i:bearer)\s++(?P<value>[^\s"']++)""",
        r"""\b(?:echo|printf)(?: -n| ["']?%s["']?)? ["']?(?P<value>[^\s"'>|]++)["']? *+"""
        r"(?:>++ *+\S*(?:token|secret|passw|credential|key)|\|[^\n;&|]{0,99}(?:login|passw))",
        r"(?:token|secret|password|credentials|netrc)\S{0,9} *+<<.{0,40}\n\s*+(?P<value>\S++)",
        r"\baws_(?:secret_access_key|session_token) (?P<value>[^\s;=]++)",
        r"""\bpassword (?P<value>[^\s"']++)[^\n]{0,99}netrc""",
        r"(?<![\w/-])(?P<value>hf_[A-Za-z\d]{20,}|(?:sk|glpat|nvapi|xox[abp])-[\w-]{16,}"
        r"|(?:gh[opsu]|github_pat)_\w{20,}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{30,}|eyJ[\w-]++\.[\w.-]{20,}"
        r"|-----BEGIN [A-Z ]*PRIVATE KEY)",
    )
]


def names_secret(name: str) -> bool:
    """Return whether a variable, a flag or a key of this name is for a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-./]", "_", name.lstrip("-")).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def secrets_in(text: str) -> Iterator[str]:
    """Yield the secrets that a text gives away by their shape or their place in it."""
    found = [match["value"] for pattern in _UNNAMED_SECRETS for match in pattern.finditer(text)]
    for match in _NAMED_VALUE.finditer(text):
        if names_secret(match["name"]) and (match["name"].startswith("-") or not match["spaced"]):
            found.append(match["value"])
    return (value for value in found if not HARMLESS_VALUE.fullmatch(value))


def without_secrets(value: Any, key: str = "") -> Any:
    """Return a part of a config, which is under `key`, with `<hidden>` in place of each secret."""
    match value:
        case dict():  # a reference, such as {fromEnv: NAME}, is not itself a secret
            return {name: without_secrets(item, str(name)) for name, item in value.items()}
        case list():
            # In a command, a value goes by the name of the flag before it.
            flags = [word if re.fullmatch(r"--[\w.-]+", str(word)) else key for word in value]
            return [without_secrets(*pair) for pair in zip(value, [key, *flags], strict=False)]
        case str() if _NO_SECRET.fullmatch(value):
            return value
        case _ if value and SECRET_NAME.search(key):
            return HIDDEN
        case str() if names_secret(key) and not HARMLESS_VALUE.fullmatch(value):
            return HIDDEN
        case str():
            for secret in sorted(secrets_in(value), key=len, reverse=True):
                value = value.replace(secret, HIDDEN)
    return value
