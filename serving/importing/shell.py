"""Reads as much of a shell script as it takes to find a command's words. It runs nothing."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

# In place of what only running the script would tell.
UNKNOWN = "\0"
MAX_EXPANSION = 100_000  # characters in one word

_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*+\)|`[^`]*+`"
_VARIABLE = r"\$\{[^}]*+\}|\$[A-Za-z_]\w*+|\$[@*#?$!\d]"
_PIECE = re.compile(
    rf"""'[^']*+'|"(?:\\.|{_SUBSTITUTION}|[^"\\])*+"|\\.|{_SUBSTITUTION}|{_VARIABLE}"""
    r"""|(?!\$\{)[^\s;&|<>'"\\]""",
    re.DOTALL,
)
WORD = rf"(?:{_PIECE.pattern})++"
_TOKEN = re.compile(
    rf"(?P<blank>[^\S\n]+|\\\n|\\$|\#[^\n]*)|(?P<redirect>[\d&]?[<>]+&?)|(?P<end>[;&|\n]+)"
    rf"|(?P<word>{WORD})",
    re.DOTALL,
)
_IN_QUOTES = re.compile(rf"\\[$`\"\\\n]|{_SUBSTITUTION}|{_VARIABLE}")
_REFERENCE = re.compile(r"\$\{?(\w+)(?:(:?)[-=](.*))?\}|\$(\w+)", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPENERS, _CLOSERS = {"if", "for", "while", "until", "case"}, {"fi", "done", "esac"}
_PREFIXES = {"then", "else", "do", "exec", "env", "nohup", "time", "{", "}"}


@dataclass(frozen=True)
class Command:
    words: list[str]
    exported: dict[str, str]  # what the script has added to its environment


def commands(script: str, variables: Mapping[str, str]) -> Iterator[Command]:
    known, exported, depth = dict(variables), set[str](), 0
    for raw in _simple_commands(script.replace("\r\n", "\n")):
        while raw and raw[0] in _PREFIXES:
            del raw[0]
        first = raw[0] if raw else ""
        depth = max(depth + (first in _OPENERS) - (first in _CLOSERS), 0)
        if first in (*_OPENERS, *_CLOSERS, "elif"):
            continue
        rest, assigned = raw[first == "export" :], dict[str, str]()
        while rest and _ASSIGNMENT.match(rest[0]):
            name, _, value = rest.pop(0).partition("=")
            assigned[name] = " ".join(_expand(value, known | assigned))
        if rest and first != "export":
            words = [word for each in rest for word in _expand(each, known)]
            yield Command(words, {name: known[name] for name in sorted(exported)} | assigned)
            continue
        known |= {name: UNKNOWN if depth else value for name, value in assigned.items()}
        exported |= {
            n for n in (*assigned, *rest) if n in known and (first == "export" or n in variables)
        }


def expand_kubernetes(text: str, variables: Mapping[str, str]) -> str:
    """`$(NAME)`, which Kubernetes leaves alone if it does not know the name."""

    def replace(match: re.Match[str]) -> str:
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    return _bounded(re.sub(r"\$\$|\$\((\w+)\)", replace, text))


def _simple_commands(script: str) -> Iterator[list[str]]:
    words, position, redirected = list[str](), 0, False
    while position < len(script):
        if not (token := _TOKEN.match(script, position)):
            line = script.count("\n", 0, position) + 1
            opened = "brace" if script[position] == "$" else "quote"
            raise ValueError(f"a {opened} on line {line} of the script is never closed")
        position = token.end()
        if token.lastgroup == "end":
            yield words
            words = []
        elif token.lastgroup == "word" and not redirected:
            words.append(token[0])
        if token.lastgroup != "blank":
            redirected = token.lastgroup == "redirect"
    yield words


def _expand(word: str, variables: Mapping[str, str]) -> list[str]:
    """A variable outside quotes may come to several words, or to none."""

    def value_of(reference: str) -> str:
        if reference.startswith("\\"):
            return reference[1:].replace("\n", "")
        if not (match := _REFERENCE.fullmatch(reference)):
            return UNKNOWN
        value = variables.get(match[1] or match[4])
        if match[3] is not None and (value is None or (match[2] and not value)):
            return UNKNOWN if "$" in match[3] else match[3].strip("\"'")
        return UNKNOWN if value is None else value

    words, quoted = [""], False
    for piece in _PIECE.findall(word):
        quoted |= piece[0] in "'\""
        if piece[0] == "'":
            words[-1] += piece[1:-1]
        elif piece[0] == '"':
            words[-1] += _IN_QUOTES.sub(lambda match: value_of(match[0]), piece[1:-1])
        elif len(piece) == 1 or piece[0] == "\\":
            words[-1] += piece[-1].replace("\n", "")
        else:
            first, *others = re.split(r"\s+", value_of(piece))
            words[-1:] = [words[-1] + first, *others]
        _bounded(words[-1])
    _bounded(" ".join(words))
    return [each for each in words if each or (quoted and len(words) == 1)]


def _bounded(text: str) -> str:
    if len(text) > MAX_EXPANSION:
        raise ValueError(f"its variables come to over {MAX_EXPANSION:,} characters")
    return text
