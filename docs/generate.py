"""Write the reference pages that come from the source's own docstrings."""

import inspect
import json
from collections.abc import Iterable
from pathlib import Path

from netwright.formats.native.schema import describe_fields, job_schema
from netwright.spec.data_source import Augment, Data, DataSource, Preprocess
from netwright.spec.document import Spec
from netwright.spec.job import Cluster, Job
from netwright.spec.layers import FAMILIES, KINDS, Layer
from netwright.spec.params import Init, Param
from netwright.spec.schedules import SCHEDULES
from netwright.spec.solver import (
    Averaging,
    Cadence,
    Checkpoints,
    Evaluation,
    MeanPrecision,
    Monitoring,
    Solver,
)

GENERATED = "<!-- Written by `make docs` from the docstrings in src/netwright/spec. -->"
SECTIONS = {
    "The top level": Job,
    "`data`": Data,
    "`preprocess`": Preprocess,
    "A feed": DataSource,
    "A feed's `augment`": Augment,
    "`solver`": Solver,
    "`solver.log`": Cadence,
    "`solver.monitor`": Monitoring,
    "`solver.averaging`": Averaging,
    "`solver.map`": MeanPrecision,
    "`solver.test` and `solver.validation`": Evaluation,
    "`solver.checkpoint`": Checkpoints,
    "`cluster`": Cluster,
}


def section(title: str, cls: type[Spec], without: Iterable[str] = ()) -> str:
    describe_fields()
    rows = []
    for name, field in cls.model_fields.items():
        if name not in without:
            key = field.alias or name
            meaning = " ".join([*(field.description or "").split(), *choices(field.annotation)])
            mark = " (or a bare value)" if key == cls.shorthand else ""
            rows.append(f"| `{key}`{mark} | {default(cls, name)} | {meaning} |")
    table = "\n".join(["| field | default | meaning |", "|---|---|---|", *rows]) if rows else ""
    return "\n\n".join(filter(None, [title, inspect.cleandoc(cls.__doc__ or ""), table]))


def default(cls: type[Spec], name: str) -> str:
    field = cls.model_fields[name]
    if field.is_required():
        return "" if name == "name" else "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, Spec):
        value = value.kind or value.document()
    return "" if value in (None, (), {}) else f"`{json.dumps(value).replace(chr(34), '')}`"


def choices(annotation: object) -> list[str]:
    words = [f"`{word}`" for word in getattr(annotation, "__args__", ()) if isinstance(word, str)]
    return [f"One of {', '.join(words)}."] if words else []


def layers_page() -> list[str]:
    parts = ["# Layers", GENERATED, "Sizes are height and width, or one number for both."]
    parts += [section("## Every layer", Layer), section("### `params`", Param)]
    parts += [section("### `init`", Init)]
    for family in FAMILIES:
        parts.append(f"## {(family.__doc__ or '').rstrip('.')}")
        for kind, cls in KINDS.items():
            if cls.__module__ == family.__name__:
                parts.append(section(f"### `{kind}`", cls, Layer.model_fields))
    return parts


def fields_page() -> list[str]:
    parts = ["# The fields of a job", GENERATED]
    parts += ["[Job files](jobs.md) shows them in use, and [Layers](layers.md) has the layers'."]
    parts += [
        section(f"## {title}", cls, Preprocess.model_fields if cls is DataSource else ())
        for title, cls in SECTIONS.items()
    ]
    parts += ["## `solver.schedule`", "`t` counts steps from the end of the warm-up."]
    return parts + [section(f"### `{kind}`", cls) for kind, cls in SCHEDULES.items()]


def pages() -> dict[str, str]:
    return {
        "fields.md": "\n\n".join(fields_page()) + "\n",
        "layers.md": "\n\n".join(layers_page()) + "\n",
        "job.schema.json": json.dumps(job_schema(), ensure_ascii=False, sort_keys=True, indent=1)
        + "\n",
    }


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
