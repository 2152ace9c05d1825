"""How a command's result becomes its JSON object."""

import math
from dataclasses import dataclass
from pathlib import Path

from netwright.cli.results import RelayedResult, Result, inline, json_value, optional


@dataclass
class Example(Result):
    loss: float | None = None
    scores: dict[str, float] | None = inline()
    report: Path | None = optional()


def test_only_an_ordinary_field_gives_null():
    assert json_value(Example()) == {"loss": None}


def test_inline_keys_stand_in_the_fields_place():
    result = Example(0.5, {"top1": 0.0, "top5": math.nan}, Path("report.html"))
    expected = [("loss", 0.5), ("top1", 0.0), ("top5", None), ("report", "report.html")]
    assert list(json_value(result).items()) == expected


def test_a_relayed_result_is_unchanged():
    values = json_value(Example(math.inf, {"top1": 1.0}))
    assert json_value(RelayedResult(values)) == values == {"loss": None, "top1": 1.0}
