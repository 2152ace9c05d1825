"""Real configs give the shapes and counts that the original reports."""

import json
import re

import pytest
from helpers import CORPUS, needs_corpus

EXPECTED = CORPUS / "singa" / "expected.json"
CONFIGS = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}


@needs_corpus
@pytest.mark.parametrize("name", CONFIGS or ["absent"])
def test_singa_config(name, cli):
    path, expected = CORPUS / "singa" / name, CONFIGS[name]
    if cause := re.search(r"^[^#\n]*?\b(kCD|kBPTT|user_type|model)\b", path.read_text(), re.M):
        findings = cli("show --json", path, status=2).json["findings"]
        assert any(cause[1] in each["message"] and each["line"] for each in findings)
        return
    shown = cli("show --json --phase train", path).json
    shapes = shown["inputs"] | {
        n: s for layer in shown["layers"] for n, s in layer["outputs"].items()
    }
    assert shown["parameters"] == expected["parameters"]
    assert {name: shapes[name] for name in expected["outputs"]} == expected["outputs"]
