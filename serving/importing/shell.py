"""Finds the commands in a shell script, and fills in their variables, without running anything."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

# Stands for text that only running the script would give, such as the output of `$(hostname)`.
UNKNOWN = "\0"
_NEXT_WORD = "\x1f"  # parts the items of an array, or of `$@`, even inside quotes
MAX_EXPANSION = 100_000  # characters in one word

_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*+\)|`[^`]*+`"
_VARIABLE = r"\$\{[^}]*+\}|\$[A-Za-z_]\w*+|\$[@*#?$!\d]"
# One piece of a word: a quoted string, an escape, a substitution, a variable or a plain character.
_PIECE = re.compile(
    rf"""'[^']*+'|"(?:\\.|{_SUBSTITUTION}|[^"\\])*+"|\\.|{_SUBSTITUTION}|{_VARIABLE}"""
    r"""|(?!\$\{)[^\s;&|<>()'"\\]""",
    re.DOTALL,
)
WORD = rf"(?:{_PIECE.pattern})++"
_ARRAY = rf"[A-Za-z_]\w*+\+?=\((?:\s|\#[^\n]*+|{WORD})*+\)"
_TOKEN = re.compile(
    rf"(?P<blank>[^\S\n]+|\\\n|\\$|\#[^\n]*)|(?P<redirect>[\d&]?[<>]+[&-]?)"
    rf"|(?P<end>[;&|()]+|\n)|(?P<word>{_ARRAY}|{WORD})",
    re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(rf"\\[$`\"\\\n]|{_SUBSTITUTION}|{_VARIABLE}")
# $NAME, ${NAME}, ${NAME[@]}, or ${NAME:-default} and its variants.
_REFERENCE = re.compile(r"\$\{?(\w+|@)(?:\[@\]|(:?)[-=](.*)|:?\?.*)?\}|\$(\w+|@)", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_BLOCK_STARTS = {"if", "for", "while", "until", "case"}
_BLOCK_ENDS = {"fi", "done", "esac"}
# Words that may come before a command without changing which command it is.
_PREFIXES = {"then", "else", "do", "exec", "env", "nohup", "time", "!", "{", "}"}


@dataclass(frozen=True)
class Command:
    """One simple command of a script, with its variables filled in."""

    words: list[str]
    exported: dict[str, str]  # what the script has added to its environment


def commands(
    script: str,
    variables: Mapping[str, str],
    arguments: Sequence[str] = (),
    on_assignment: Callable[[str, str], None] = lambda name, value: None,
) -> Iterator[Command]:
    """Yield a script's commands in order, given the environment and arguments that it starts with.

    Raises `ValueError` if a quote or a brace is never closed, or the variables grow too large.
    """
    positional = {str(number): each for number, each in enumerate(arguments, start=1)}
    if arguments:
        positional["@"] = _NEXT_WORD.join(arguments)
    known = {**variables, **positional}
    exported: set[str] = set()
    depth = 0  # how many blocks, such as `if` and `for`, are open
    for raw in _split_commands(script.replace("\r\n", "\n")):
        while raw and raw[0] in _PREFIXES:
            del raw[0]
        first = raw[0] if raw else ""
        if first in _BLOCK_STARTS:
            depth += 1
            if first in ("for", "case"):
                continue
            del raw[0]  # its condition is a command too
        if first in _BLOCK_ENDS:
            depth = max(depth - 1, 0)
            continue
        if first == "elif":
            continue
        if first == "shift" or raw[:2] == ["set", "--"]:
            known |= dict.fromkeys(positional, UNKNOWN)

        is_export = first == "export"
        assigned, rest = _leading_assignments(raw[1:] if is_export else raw, known)
        for name, value in assigned.items():
            on_assignment(name, value)
        if rest and not is_export:
            words = [word for each in rest for word in _expand(each, known)]
            yield Command(words, {name: known[name] for name in sorted(exported)} | assigned)
            continue
        # Inside a block, only running the script would tell whether an assignment happens.
        known |= {name: UNKNOWN if depth else value for name, value in assigned.items()}
        # A variable that came from the environment is exported already.
        exported |= {
            name
            for name in (*assigned, *rest)
            if name in known and (is_export or name in variables)
        }


def expand_kubernetes(text: str, variables: Mapping[str, str]) -> str:
    """Fill in `$(NAME)` as Kubernetes does, which leaves it as it is if the name is unknown."""

    def replace(match: re.Match[str]) -> str:
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    return _bounded(re.sub(r"\$\$|\$\((\w+)\)", replace, text))


def _split_commands(script: str) -> Iterator[list[str]]:
    """Yield the words of each simple command as written, without comments and redirections."""
    words: list[str] = []
    position = 0
    redirect = ""  # the redirection whose target the next word is
    end_mark = ""  # of the here-document that starts on the next line
    while position < len(script):
        token = _TOKEN.match(script, position)
        if not token:
            line = script.count("\n", 0, position) + 1
            opened = "brace" if script[position] == "$" else "quote"
            raise ValueError(f"a {opened} on line {line} of the script is never closed")
        position = token.end()
        if token.lastgroup == "end":
            yield words
            words = []
            if end_mark and token[0] == "\n":
                last_line = re.compile(rf"^\t*{re.escape(end_mark)}$", re.M).search(
                    script, position
                )
                position, end_mark = last_line.end() if last_line else len(script), ""
        elif token.lastgroup == "word" and not redirect:
            words.append(token[0])
        elif token.lastgroup == "word" and redirect in ("<<", "<<-"):
            end_mark = token[0].strip("\"'\\")
        if token.lastgroup != "blank":
            redirect = token[0] if token.lastgroup == "redirect" else ""
    yield words


def _leading_assignments(
    raw: list[str], variables: dict[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Return the values of the `NAME=value` words that start a command, and the other words."""
    assigned: dict[str, str] = {}
    for position, word in enumerate(raw):
        if not (match := _ASSIGNMENT.match(word)):
            return assigned, raw[position:]
        name, appends, value = match.groups()
        known = variables | assigned
        before = known.get(name, "") if appends else ""
        if value.startswith("("):
            items = [each for line in _split_commands(value[1:-1]) for each in line]
            words = [each for item in items for each in _expand(item, known)]
            assigned[name] = _bounded(_NEXT_WORD.join([before, *words] if before else words))
        else:
            assigned[name] = _bounded(before + " ".join(_expand(value, known)))
    return assigned, []


def _expand(word: str, variables: Mapping[str, str]) -> list[str]:
    """Remove a word's quotes and fill in its variables.

    A variable outside quotes is split at spaces, so the result may be several words, or none.
    """
    words = [""]
    quoted = False
    for piece in _PIECE.findall(word):
        if piece[0] == "'":
            quoted = True
            words[-1] += piece[1:-1]
        elif piece[0] == '"':
            quoted = True
            words[-1] += _IN_DOUBLE_QUOTES.sub(lambda m: _value_of(m[0], variables), piece[1:-1])
        elif len(piece) == 1 or piece[0] == "\\":
            words[-1] += piece[-1].replace("\n", "")
        else:
            first, *others = re.split(r"\s+", _value_of(piece, variables))
            words[-1] += first
            words += others
        _bounded(words[-1])
    _bounded(" ".join(words))
    words = [item for each in words for item in each.split(_NEXT_WORD)]
    return [each for each in words if each or (quoted and len(words) == 1)]


def _value_of(piece: str, variables: Mapping[str, str]) -> str:
    """Return the text that an escape, a variable or a substitution stands for, or `UNKNOWN`."""
    if piece.startswith("\\"):
        return piece[1:].replace("\n", "")
    match = _REFERENCE.fullmatch(piece)
    if not match:
        return UNKNOWN
    braced_name, colon, default, bare_name = match.groups()
    value = variables.get(braced_name or bare_name)
    if default is not None and (value is None or (colon and not value)):
        return UNKNOWN if "$" in default else default.strip("\"'")
    return UNKNOWN if value is None else value


def _bounded(text: str) -> str:
    """Return the text, or raise if it is too long: a few lines of `A=$A$A` would fill memory."""
    if len(text) > MAX_EXPANSION:
        raise ValueError(f"its variables come to over {MAX_EXPANSION:,} characters")
    return text
