"""The JSON Schema of a native job, for editors: the specs' fields in all their short forms."""

import ast
import functools
import inspect
import itertools
import textwrap
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from netwright.formats.native.blocks import RESIDUAL, YOLO
from netwright.spec.document import Spec
from netwright.spec.job import Job
from netwright.spec.layers import KINDS
from netwright.spec.schedules import SCHEDULES
from netwright.spec.types import Phase

Schema = dict[str, Any]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _any_of(*forms: Schema) -> Schema:
    return {"anyOf": list(forms)}


def _record(properties: Schema, *required: str) -> Schema:
    fields = {"properties": properties, "required": list(required)}
    return {"type": "object", **fields, "additionalProperties": False}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        """Allow a single value too, as `Many` and `Pair` do."""
        full = super().function_before_schema(schema)
        single = full.get("items") or next(iter(full.get("prefixItems", [])), None)
        return _any_of(single, full) if single else full


@functools.cache
def describe_fields() -> None:
    """Give every field its docstring. Pydantic can, but at each import, and that is slow."""
    texts = {cls: _docstrings(cls) for cls in _descendants(Spec)}
    for cls in _descendants(Spec):
        for name, field in cls.model_fields.items():
            owners = (base for base in cls.__mro__ if name in inspect.get_annotations(base))
            field.description = texts[next(owners)].get(name)
    for cls in _descendants(Spec):
        cls.model_rebuild(force=True)


def _docstrings(cls: type) -> dict[str, str]:
    definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    assert isinstance(definition, ast.ClassDef)
    texts = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                texts[name] = inspect.cleandoc(text)
    return texts


def job_schema() -> Schema:
    """Return the JSON Schema of a native job."""
    describe_fields()
    classes: list[type[Spec]] = [Job, *KINDS.values(), *SCHEDULES.values()]
    wanted: Any = [(cls, "validation") for cls in classes]
    definitions: Schema = models_json_schema(wanted, schema_generator=_Generator)[1]["$defs"]
    job = definitions.pop("Job")
    _add_layers(definitions, job)
    _add_schedules(definitions)
    _add_shared_data_source_fields(definitions)
    for cls in dict.fromkeys(_descendants(Spec)):
        if cls.shorthand and (full := definitions.get(cls.__name__)):
            definitions[cls.__name__] = _any_of(full, full["properties"][cls.shorthand])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **job, "$defs": definitions}


def _descendants(cls: type[Spec]) -> list[type[Spec]]:
    return [each for child in cls.__subclasses__() for each in (child, *_descendants(child))]


def _add_layers(definitions: Schema, job: Schema) -> None:
    layers = {"type": "array", "items": _ref("Entry")}
    definitions["Argument"] = {"type": "string", "pattern": "^\\$"}
    common = definitions.pop("Layer")["properties"] | {
        "repeat": {"type": "integer", "minimum": 0, "description": "This many, in a row."}
    }
    for name, field in common.items():
        definitions[f"layer.{name}"] = _any_of(field, _ref("Argument"))

    options = {}
    for kind, cls in KINDS.items():
        full = definitions[cls.__name__]
        properties = {k: _any_of(v, _ref("Argument")) for k, v in full["properties"].items()}
        full["properties"] = properties | {name: _ref(f"layer.{name}") for name in common}
        full["required"].remove("name")
        described = {"description": inspect.cleandoc(cls.__doc__ or "")}
        options[kind] = _any_of(_ref(cls.__name__), {"type": "null"}) | described

    wiring = {name: _ref(f"layer.{name}") for name in ("name", "from", "repeat")}
    residual = _record({"layers": layers, "shortcut": layers, **wiring}, "layers")
    options[RESIDUAL] = _any_of(layers, residual) | {"description": "layers(x) + shortcut(x)."}
    options[YOLO] = _any_of(_ref("YoloLoss"), _ref("RegionLoss")) | {"description": "A head."}
    # Any other name may be a block or a plugin, which a schema cannot know.
    entry = {"type": "object", "properties": options, "minProperties": 1, "maxProperties": 1}
    definitions["Entry"] = _any_of({"enum": list(KINDS)}, {"type": "string"}, entry)

    block = _any_of(layers, _record({"layers": layers, "defaults": {"type": "object"}}, "layers"))
    job["properties"]["layers"] |= layers
    job["properties"]["blocks"] = {
        "type": "object",
        "additionalProperties": block,
        "description": "Named lists of layers, in which `$name` stands for an argument.",
    }


def _add_schedules(definitions: Schema) -> None:
    for kind, cls in SCHEDULES.items():
        full = definitions[cls.__name__]
        full["properties"]["type"] = {"const": kind}
        full["required"] = ["type", *full.get("required", [])]
    forms = (_ref(cls.__name__) for cls in SCHEDULES.values())
    definitions["Schedule"] = _any_of({"enum": list(SCHEDULES)}, *forms)


def _add_shared_data_source_fields(definitions: Schema) -> None:
    del definitions["DataSource"]["required"]
    phases = {phase: definitions["Data"]["properties"][phase] for phase in get_args(Phase)}
    definitions["Data"]["properties"] = phases | definitions["DataSource"]["properties"]
