"""Describes the config's keys: as a JSON Schema, and as the tables of docs/config.md.

Each key's description is the string that follows its field, and each section's is the first
paragraph of its class's docstring. `make docs` runs this module to write both files.
"""

import ast
import inspect
import itertools
import json
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from policies.registry import PolicyRef
from policies.settings import Settings
from serving.config.file import IMPORT_PATHS
from serving.config.root import Config

_MARK = "<!-- What follows is made from the config's models by `make docs`. -->"
_TYPE_NAMES = {"string": "text", "boolean": "boolean", "object": "mapping"}

_FAMILIES = [ref.family for base in PolicyRef.__subclasses__() for ref in base.__subclasses__()]
# By the name of a built-in policy's class, the name that a config calls it.
_POLICY_NAMES = {
    policy.__name__: name for family in _FAMILIES for name, policy in family.built_in.items()
}

Json = dict[str, Any]


def file_schema() -> Json:
    """Return the JSON Schema of a config file. It checks only the `args` of Sluice applications."""
    models: list[type[BaseModel]] = [Config]
    models += [policy for family in _FAMILIES for policy in family.built_in.values()]
    _, definitions = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_SchemaGenerator
    )
    is_sluice = {"properties": {"import_path": {"enum": IMPORT_PATHS}}, "required": ["import_path"]}
    application = {"if": is_sluice, "then": {"properties": {"args": _ref(Config)}}}
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": "A Ray Serve config with a Sluice application",
        "type": "object",
        "properties": {"applications": {"type": "array", "items": application}},
        "required": ["applications"],
        **definitions,
    }


def generated_docs(docs: Path) -> dict[Path, str]:
    """Return the text of the schema and of the reference, by their paths in the docs folder.

    The introduction of the reference is written by hand, and is kept.
    """
    schema = file_schema()
    page = docs / "config.md"
    introduction = page.read_text(encoding="utf-8").partition(_MARK)[0]
    tables = _Reference(schema["$defs"]).blocks("Config")
    return {
        docs / "config.schema.json": json.dumps(schema, indent=1) + "\n",
        page: introduction + "\n\n".join([_MARK, *tables]) + "\n",
    }


class _SchemaGenerator(GenerateJsonSchema):
    """Pydantic's generator, made to keep the keys in order and add descriptions and defaults."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Leave the default out, for `model_schema` to add as a config would spell it."""
        return self.generate_inner(schema["schema"])

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        model = schema["cls"]
        descriptions = _descriptions(model)
        defaults = _defaults(model)
        for name, field in model.model_fields.items():
            key = described["properties"][field.alias or name]
            if name in descriptions:
                key["description"] = descriptions[name]
            if name in defaults:
                key["default"] = defaults[name]
        if "description" in described:
            first_paragraph = described["description"].split("\n\n")[0]
            described["description"] = " ".join(first_paragraph.split())
        if issubclass(model, PolicyRef):
            built_in = model.family.built_in
            described["properties"]["pluginRef"]["examples"] = list(built_in)
            described["allOf"] = [_parameters_of(*each) for each in built_in.items()]
        return described


def _parameters_of(name: str, policy: type[Settings]) -> Json:
    """Return the rule that checks `parameters` when `pluginRef` names this built-in policy."""
    return {
        "if": {"properties": {"pluginRef": {"const": name}}},
        "then": {"properties": {"parameters": _ref(policy)}},
    }


def _ref(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": f"#/$defs/{model.__name__}"}


def _defaults(model: type[BaseModel]) -> Json:
    """Return, by field, the defaults that are worth showing: plain values, and policies' names."""
    plain = {n for n, f in model.model_fields.items() if isinstance(f.default, str | int | float)}
    shown = model.model_construct().model_dump(mode="json", by_alias=False, include=plain)
    for name, field in model.model_fields.items():
        if isinstance(field.default, PolicyRef):
            shown[name] = {"pluginRef": field.default.plugin_ref}
    return shown


def _descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Return, by field, the string that follows it in the source of the model or of a base.

    Pydantic has an option for this, but it would read the source at every start of Sluice.
    """
    descriptions = {}
    for cls in reversed(model.__mro__[: model.__mro__.index(Settings)]):
        if cls.__name__.isidentifier():  # not a generic's instance, which has no source
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
            assert isinstance(definition, ast.ClassDef)
            for pair in itertools.pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        descriptions[name] = " ".join(text.split())
    return descriptions


class _Reference:
    """Writes the Markdown reference from the schema's definitions, one table for each section."""

    def __init__(self, definitions: dict[str, Json]) -> None:
        self._definitions = definitions
        self._linked: list[str] = []  # the sections that a table has linked to, in order

    def blocks(self, name: str) -> Iterator[str]:
        """Yield a section's heading and table, then those of the sections it first links to."""
        section = self._definitions[name]
        linked_before = len(self._linked)
        yield f"## {_POLICY_NAMES.get(name, name)}"
        if "description" in section:
            yield section["description"]
        keys = sorted(section["properties"], key=lambda key: key != "name")  # `name` goes first
        rows = [self._row(key, section) for key in keys]
        yield "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows])
        for inner in self._linked[linked_before:]:
            yield from self.blocks(inner)

    def _row(self, key: str, section: Json) -> str:
        field = section["properties"][key]
        default = field.get("default", "")
        if isinstance(default, dict):
            default = default["pluginRef"]
        shown = f"`{default if isinstance(default, str) else json.dumps(default)}`"
        if default == "":
            shown = "required" if key in section.get("required", ()) else ""
        return f"| `{key}` | {self._type(field)} | {shown} | {field['description']} |"

    def _type(self, field: Json) -> str:
        if "$ref" in field:
            return self._link(field["$ref"])
        if "title" in field:
            return str(field["title"])
        if "anyOf" in field:
            return " or ".join(self._type(k) for k in field["anyOf"] if k.get("type") != "null")
        if "enum" in field:
            return ", ".join(f"`{value}`" for value in field["enum"])
        if field["type"] == "array":
            return f"list of {self._type(field['items'])}"
        return _TYPE_NAMES.get(field["type"], str(field["type"]))

    def _link(self, ref: str) -> str:
        """Return a link to a section's table, or to each built-in choice if it is a policy."""
        name = ref.rpartition("/")[2]
        section = self._definitions[name]
        if choices := section.get("allOf"):
            refs = [each["then"]["properties"]["parameters"]["$ref"] for each in choices]
            return f"policy: {', '.join(map(self._link, refs))}"
        title = _POLICY_NAMES.get(name, name)
        if not section["properties"]:
            return title  # it has no keys, and so no table
        if name not in self._linked:
            self._linked.append(name)
        return f"[{title}](#{title.lower()})"


if __name__ == "__main__":
    for path, text in generated_docs(Path(sys.argv[1])).items():
        path.write_text(text, encoding="utf-8")
