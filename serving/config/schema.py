"""The JSON Schema of a config file. Each key is described by the string that follows its field."""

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

FAMILIES = [ref.family for base in PolicyRef.__subclasses__() for ref in base.__subclasses__()]


def file_schema() -> dict[str, Any]:
    """Serve's own keys, and other applications, are left to Serve."""
    models: list[type[BaseModel]] = [Config]
    models += [policy for family in FAMILIES for policy in family.built_in.values()]
    _, definitions = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_Generator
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


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # `model_schema` writes it as the config does

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, model = super().model_schema(schema), schema["cls"]
        meanings, defaults = _meanings(model), _defaults(model)
        for name, field in model.model_fields.items():
            key = described["properties"][field.alias or name]
            key |= {"description": meanings[name]} if name in meanings else {}
            key |= {"default": defaults[name]} if name in defaults else {}
        if "description" in described:
            described["description"] = " ".join(described["description"].split("\n\n")[0].split())
        if issubclass(model, PolicyRef):
            built_in = model.family.built_in
            described["properties"]["pluginRef"]["examples"] = list(built_in)
            described["allOf"] = [_parameters_of(*each) for each in built_in.items()]
        return described


def _parameters_of(name: str, policy: type[Settings]) -> dict[str, Any]:
    return {
        "if": {"properties": {"pluginRef": {"const": name}}},
        "then": {"properties": {"parameters": _ref(policy)}},
    }


def _ref(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": f"#/$defs/{model.__name__}"}


def _defaults(model: type[BaseModel]) -> dict[str, Any]:
    """Those worth showing: values, and the names of policies."""
    plain = {n for n, f in model.model_fields.items() if isinstance(f.default, str | int | float)}
    shown = model.model_construct().model_dump(mode="json", by_alias=False, include=plain)
    for name, field in model.model_fields.items():
        if isinstance(field.default, PolicyRef):
            shown[name] = {"pluginRef": field.default.plugin_ref}
    return shown


def _meanings(model: type[BaseModel]) -> dict[str, str]:
    """Read here, as pydantic's own option for it would read the source at every start."""
    meanings = {}
    for cls in reversed(model.__mro__[: model.__mro__.index(Settings)]):
        if cls.__name__.isidentifier():  # not a generic's instance, which has no source
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
            assert isinstance(definition, ast.ClassDef)
            for pair in itertools.pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        meanings[name] = " ".join(text.split())
    return meanings


# MERGED reference:
# MERGED Writes the config's schema, and the tables of its reference, into a folder of docs.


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
