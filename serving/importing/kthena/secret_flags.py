"""Keeps secrets out of a command that is copied into the config, which Serve logs."""

import re

from router.secrets import SECRET_NAME
from serving.importing.fields import Field
from serving.importing.kthena.shell import WORD

_SECRET_FLAG = re.compile(
    r"--(?:[a-z]+[-_])*(?:api[-_]?keys?|(?:hf|hub|api|auth|access)[-_]token|secret|password)"
)
_IN_SCRIPT = re.compile(rf"(?<!\S)({_FLAG.pattern})(?:=|(?:[^\S\n]|\\\n)++(?!--))({WORD})", re.S)
_ASSIGNMENT = re.compile(rf"(?<![^\s;&|])(\w++)=({WORD})", re.S)
_REFERENCE = re.compile(r"\"?\$\{?\w+\}?\"?")


def without_secrets(words: list[str], where: Field) -> list[str]:
    """Any word may be a script."""

    def drops(flag: str, value: str) -> bool:
        if "key" in flag:
            where.omit(flag, "it would lock the router out of its own engine")
        elif _REFERENCE.fullmatch(value):
            return False
        else:
            where.omit(flag, "it is a secret; give it in env, with fromEnv")
        return True

    def referred(assignment: re.Match[str]) -> str:
        name, value = assignment.groups()
        if not SECRET_NAME.search(name) or _REFERENCE.fullmatch(value):
            return assignment[0]
        where.change(f"{name} is read from the node's environment: set {name} where Ray starts")
        return "" if assignment[0] == assignment.string else f'{name}="${name}"'

    kept, rest = [], words[::-1]
    while rest:
        flag, equals, value = (word := rest.pop()).partition("=")
        has_value = equals or (rest and not rest[-1].startswith("--"))
        if _SECRET_FLAG.fullmatch(flag) and has_value and drops(flag, value if equals else rest[-1]):
            del rest[len(rest) - (not equals) :]
            continue
        shown = _IN_SCRIPT.sub(lambda match: "" if drops(*match.groups()) else match[0], word)
        if (shown := _ASSIGNMENT.sub(referred, shown)) or not word:
            kept.append(shown)
    return kept
