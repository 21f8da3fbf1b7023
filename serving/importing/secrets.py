"""Finds the secrets in a pod's commands and variables, so that an import writes out none.

Once a secret has been recognised in one place, it is known wherever else it appears.
"""

import itertools
import re
from pathlib import PurePosixPath

from serving.config.secrets import HARMLESS_VALUE, names_secret, secrets_in
from serving.importing.shell import WORD
from serving.importing.source import Field

# A shorter secret is recognised only as a whole value, or the key `test` would hide `org/test-7b`.
_DISTINCTIVE_LENGTH = 6

_FLAG_IN_SCRIPT = re.compile(rf"(?<!\S)(--[\w.-]++)(?:=|(?:[^\S\n]|\\\n)++(?!--))({WORD})", re.S)
_ASSIGNMENT = re.compile(rf"(?<![^\s;&|(])(\w++)=({WORD})", re.S)


class Secrets:
    """The secrets that an import has seen so far."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def note_variable(self, name: str, value: str) -> None:
        """Remember the secrets in a variable, or in any other named value."""
        self._values.update(secrets_in(value))
        if names_secret(name) and not HARMLESS_VALUE.fullmatch(value):
            self._values.add(value)

    def note_command(self, words: list[str]) -> None:
        """Remember the secrets in a command whose variables have been filled in."""
        self._values.update(secrets_in(" ".join(words)))
        logs_in = "login" in words[1:3] or PurePosixPath(words[0]).name in ("sshpass", "redis-cli")
        for before, word in itertools.pairwise(words):
            if logs_in and before in ("login", "-p", "-a") and not word.startswith("-"):
                self.note_variable("password", word)
            elif word.startswith("--"):
                name, _, value = word.partition("=")
                self.note_variable(name, value)
            elif before.startswith("--") and "=" not in before:
                self.note_variable(before, word)

    def is_secret(self, value: str) -> bool:
        """Return whether a value is a secret, or has one in it."""
        return value in self._values or self.found_in(value)

    def found_in(self, text: str) -> bool:
        """Return whether a text has a secret in it that cannot be there by chance."""
        known = (each for each in self._values if len(each) >= _DISTINCTIVE_LENGTH)
        return any(secrets_in(text)) or any(each in text for each in known)

    def removed_from(self, words: list[str], where: Field) -> list[str]:
        """Return a command without its secret flags and variables, in words or inside a script.

        It fails if a secret is anywhere else, since the command would not work without it.
        """
        kept: list[str] = []
        rest = words[::-1]  # the next word is last
        while rest:
            word = rest.pop()
            flag, equals, value = word.partition("=")
            if re.fullmatch(r"--[\w.-]+", flag):
                takes_next = not equals and bool(rest) and not rest[-1].startswith("--")
                if _drop_flag(flag, rest[-1] if takes_next else value, where):
                    while takes_next:
                        rest.pop()
                        takes_next = flag.endswith("s") and bool(rest) and rest[-1][:1] != "-"
                    continue
            cleaned = self._script_without_secrets(word, where)
            if cleaned or not word:
                kept.append(cleaned)
        line = " ".join(kept)
        if self.found_in(line) or not self._values.isdisjoint(re.split(r"""[\s"';=]+""", line)):
            where.fail(
                "has a secret that the command cannot do without; give it in a variable under "
                "env, and have a shell fill it in"
            )
        return kept

    def _script_without_secrets(self, script: str, where: Field) -> str:
        """Remove a script's secret flags, and take its secret variables from the environment."""

        def replace_flag(match: re.Match[str]) -> str:
            return "" if _drop_flag(match[1], match[2], where) else match[0]

        def replace_assignment(match: re.Match[str]) -> str:
            name, value = match.groups()
            self.note_variable(name, value.strip("\"'"))
            if not (self.is_secret(value.strip("\"'")) or self.found_in(match[0])):
                return match[0]
            where.note_change(
                f"{name} is read from the node's environment: set {name} where Ray starts"
            )
            is_whole_word = match[0] == match.string  # as after `env`, where no shell fills it in
            return "" if is_whole_word else f'{name}="${name}"'

        return _ASSIGNMENT.sub(replace_assignment, _FLAG_IN_SCRIPT.sub(replace_flag, script))


def _drop_flag(flag: str, value: str, where: Field) -> bool:
    """Return whether a flag must be dropped for the secret that it gives, and if so note why."""
    if not (value and names_secret(flag)):
        return False
    if re.search(r"api[-_]?keys?$", flag):
        where.leave_out_part(flag, "it would lock the router out of its own engine")
        return True
    if HARMLESS_VALUE.fullmatch(value):
        return False
    where.leave_out_part(flag, "it is a secret; give it in env, with fromEnv")
    return True
