"""The original frameworks' answers."""

import json

import conform
import pytest
from helpers import CASES


@pytest.mark.parametrize(
    ("engine", "via"), [("tuned", None), ("reference", None), ("auto", "native")]
)
@pytest.mark.parametrize(
    "folder",
    sorted(file.parent for file in CASES.rglob("case.json")),
    ids=lambda folder: f"{folder.parent.name}/{folder.name}",
)
def test_case(folder, engine, via, said):
    conform.run_case(folder, json.loads((folder / "case.json").read_text()), via, engine)
    assert not [finding for finding in said if finding.code == "missing-weights"]
