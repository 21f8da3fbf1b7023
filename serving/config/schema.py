"""The JSON Schema of a config file. Each key is described by the string that follows its field."""

import ast
import inspect
import itertools
import textwrap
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
