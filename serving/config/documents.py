"""Reads YAML strictly, and within limits."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from router.access.keys import PLAIN_KEY
from router.bounds import config_problem, config_shape
from router.secrets import HIDDEN
from router.shape import Shape

_ENDLESS = 0, sys.maxsize, 0  # what an anchor comes to if it holds itself


class ConfigError(Exception):
    def __init__(self, *problems: str) -> None:
        # A key pasted in the wrong place would be quoted as an unknown name.
        self.problems = tuple(PLAIN_KEY.sub(HIDDEN, problem) for problem in problems)
        super().__init__("\n".join(self.problems))


def largest_config() -> Shape:
    try:
        return config_shape()
    except ValueError as error:
        raise ConfigError(str(error)) from None


class ParseAllowance:
    """Counts what documents come to with their aliases written out, as they are read."""

    def __init__(self) -> None:
        self.most = largest_config()
        self.size = self.values = 0

    def take(self, size: int, depth: int, values: int, mark: Any) -> None:
        self.size, self.values = self.size + size, self.values + values
        if excess := self.most.passed_by_counts(self.size, depth, self.values):
            problem = f"with its aliases written out, it {config_problem(excess)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def read_documents(path: Path) -> list[Any]:
    limit, data = largest_config().size, bytearray()
    try:
        with path.open("rb") as file:
            while len(data) <= limit and (more := file.read(2**20)):
                data += more
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise ConfigError(f"{path} {config_problem('size')}")
    return parse_documents(bytes(data), str(path))


def parse_documents(data: bytes, origin: str, allowance: ParseAllowance | None = None) -> list[Any]:
    """Those that are not empty."""
    loader: Any = functools.partial(_Loader, allowance=allowance or ParseAllowance())
    try:
        return [document for document in yaml.load_all(data, loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise ConfigError(*(f"{origin}: {p}" for p in _syntax_problems(error, data))) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {error}") from None
    except (LookupError, AttributeError):  # as PyYAML fails on `!!bool maybe`
        raise ConfigError(f"{origin} has a value that does not fit its !! tag") from None


class _Loader(yaml.SafeLoader):
    def __init__(self, data: bytes, allowance: ParseAllowance) -> None:
        super().__init__(data)
        self._allowance = allowance
        self._depth = self._deepest = 0
        self._anchored: dict[yaml.Node, tuple[int, int, int]] = {}  # size, depth and values

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stops at the value that passes a limit, before any alias or merge is written out."""
        event, allowance = self.peek_event(), self._allowance  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._count(*self._anchored.get(node, _ENDLESS), event.start_mark)
            return node
        size, values, deepest = allowance.size, allowance.values, self._deepest
        self._deepest, inward = self._depth, isinstance(event, yaml.CollectionStartEvent)
        self._count(0 if inward else len(event.value), inward, 1, event.start_mark)
        self._depth += inward
        node = super().compose_node(parent, index)
        self._depth -= inward
        if event.anchor:
            depth = self._deepest - self._depth
            self._anchored[node] = allowance.size - size, depth, allowance.values - values
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, size: int, depth: int, values: int, mark: Any) -> None:
        self._deepest = max(self._deepest, self._depth + depth)
        self._allowance.take(size, self._deepest, values, mark)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would keep the last of two equal keys and say nothing. Merges come later."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value in ("env", "command") and isinstance(value, yaml.CollectionNode):
                    self._check_stays_text(value)
        return node

    def _check_stays_text(self, parent: yaml.CollectionNode) -> None:
        """YAML reads `3.10` as 3.1, `0755` as 493 and `off` as false."""
        for item in parent.value:
            node = item[1] if isinstance(item, tuple) else item
            if node.tag.endswith((":int", ":float", ":bool")):
                read = str(self.construct_object(node)).lower()
                if read != node.value.lower():
                    problem = f"YAML reads {node.value} as {read}; put it in quotes"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _syntax_problems(error: yaml.MarkedYAMLError, data: bytes) -> Iterator[str]:
    line = error.problem_mark.line + 1 if error.problem_mark else "?"
    yield f"line {line}: {error.problem} {error.context or ''}".strip()
    # It comes with text pasted from a web page, cannot be seen, and trips YAML on another line.
    for number, text in enumerate(data.splitlines(), start=1):
        if "\N{NO-BREAK SPACE}".encode() in text:
            yield f"line {number}: has a no-break space, which YAML does not take for a space"
