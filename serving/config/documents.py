"""Reads YAML strictly, and within limits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from router.access.keys import PLAIN_KEY
from router.secrets import HIDDEN

MAX_BYTES = 8 * 2**20
MAX_VALUES = 1_000_000  # with every alias written out


class ConfigError(Exception):
    def __init__(self, *problems: str) -> None:
        # A key pasted in the wrong place would be quoted as an unknown name.
        self.problems = tuple(PLAIN_KEY.sub(HIDDEN, problem) for problem in problems)
        super().__init__("\n".join(self.problems))


def read_documents(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES // 2**20} MiB")
    return parse_documents(data, str(path))


def parse_documents(data: bytes, origin: str) -> list[Any]:
    """Those that are not empty."""
    try:
        return [document for document in yaml.load_all(data, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise ConfigError(*(f"{origin}: {p}" for p in _syntax_problems(error, data))) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {error}") from None
    except (LookupError, AttributeError):  # as PyYAML fails on `!!bool maybe`
        raise ConfigError(f"{origin} has a value that does not fit its !! tag") from None


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        if _count_values(node, {}) > MAX_VALUES:
            problem = f"with its aliases written out, it has over {MAX_VALUES:,} values"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_document(node)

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


def _count_values(node: yaml.Node, counted: dict[int, int]) -> int:
    if id(node) not in counted:
        counted[id(node)] = MAX_VALUES  # what it comes to if it holds itself
        items = node.value if isinstance(node, yaml.CollectionNode) else ()
        inside = (item[1] if isinstance(item, tuple) else item for item in items)
        counted[id(node)] = 1 + sum(_count_values(each, counted) for each in inside)
    return counted[id(node)]


def _syntax_problems(error: yaml.MarkedYAMLError, data: bytes) -> Iterator[str]:
    line = error.problem_mark.line + 1 if error.problem_mark else "?"
    yield f"line {line}: {error.problem} {error.context or ''}".strip()
    # It comes with text pasted from a web page, cannot be seen, and trips YAML on another line.
    for number, text in enumerate(data.splitlines(), start=1):
        if "\N{NO-BREAK SPACE}".encode() in text:
            yield f"line {number}: has a no-break space, which YAML does not take for a space"
