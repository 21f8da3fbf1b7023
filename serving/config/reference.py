"""Writes the config's schema, and the tables of its reference, into a folder of docs."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from serving.config.schema import FAMILIES, file_schema

MARK = "<!-- What follows is made from the config's models by `make docs`. -->"

_POLICIES = {policy.__name__: name for f in FAMILIES for name, policy in f.built_in.items()}
_KINDS = {"string": "text", "boolean": "boolean", "object": "mapping"}

Json = dict[str, Any]


def files(docs: Path) -> dict[Path, str]:
    schema, page = file_schema(), docs / "config.md"
    introduction = page.read_text(encoding="utf-8").partition(MARK)[0]
    return {
        docs / "config.schema.json": json.dumps(schema, indent=1) + "\n",
        page: introduction + "\n\n".join([MARK, *_Tables(schema["$defs"]).of("Config")]) + "\n",
    }


class _Tables:
    """One for each section, followed by those of the sections that it is the first to name."""

    def __init__(self, definitions: dict[str, Json]) -> None:
        self._definitions = definitions
        self._met: list[str] = []

    def of(self, name: str) -> Iterator[str]:
        section, before = self._definitions[name], len(self._met)
        yield f"## {_POLICIES.get(name, name)}"
        yield from [section["description"]] if "description" in section else ()
        keys = sorted(section["properties"], key=lambda key: key != "name")
        rows = [self._row(key, section) for key in keys]
        yield "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows])
        for inner in self._met[before:]:
            yield from self.of(inner)

    def _row(self, key: str, section: Json) -> str:
        field = section["properties"][key]
        default = field.get("default", "")
        if isinstance(default, dict):
            default = default["pluginRef"]
        shown = f"`{default if isinstance(default, str) else json.dumps(default)}`"
        if default == "":
            shown = "required" if key in section.get("required", ()) else ""
        return f"| `{key}` | {self._kind(field)} | {shown} | {field['description']} |"

    def _kind(self, field: Json) -> str:
        if "$ref" in field:
            return self._link(field["$ref"])
        if "title" in field:
            return str(field["title"])
        if "anyOf" in field:
            return " or ".join(self._kind(k) for k in field["anyOf"] if k.get("type") != "null")
        if "enum" in field:
            return ", ".join(f"`{value}`" for value in field["enum"])
        if field["type"] == "array":
            return f"list of {self._kind(field['items'])}"
        return _KINDS.get(field["type"], str(field["type"]))

    def _link(self, ref: str) -> str:
        section = self._definitions[name := ref.rpartition("/")[2]]
        if choices := section.get("allOf"):
            links = (
                self._link(each["then"]["properties"]["parameters"]["$ref"]) for each in choices
            )
            return f"policy: {', '.join(links)}"
        title = _POLICIES.get(name, name)
        if not section["properties"]:
            return title
        self._met += [name] if name not in self._met else []
        return f"[{title}](#{title.lower()})"


if __name__ == "__main__":
    for path, text in files(Path(sys.argv[1])).items():
        path.write_text(text, encoding="utf-8")
