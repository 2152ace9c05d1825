"""Every engine and conversion gives the answers recorded from the original frameworks."""

import json

import conform
import pytest
from helpers import CASES, CORPUS

FOLDERS = [
    file.parent
    for root in (CASES, CORPUS / "caffe", CORPUS / "darknet", CORPUS / "mxnet")
    for file in sorted(root.rglob("case.json"))
]
WAYS = [("tuned", None), ("reference", None), ("auto", "native")]
EXPORTED_WAYS = [("auto", "onnx"), ("onnxruntime", None)]


def runs():
    for folder in FOLDERS:
        case = json.loads((folder / "case.json").read_text())
        exports = case["kind"] == "forward" and case.get("onnx", True)
        for engine, via in WAYS + EXPORTED_WAYS * exports:
            name = f"{folder.parent.name}/{folder.name}-{via or engine}"
            yield pytest.param(folder, case, engine, via, id=name)


@pytest.mark.parametrize(("folder", "case", "engine", "via"), list(runs()))
def test_case(folder, case, engine, via, said):
    conform.run_case(folder, case, via, engine)
    lacks_a_layer = folder.name in ("weights_by_name", "dontload", "partial_weights")
    assert any(finding.code == "missing-weights" for finding in said) == lacks_a_layer
