import json
import pickle
from dataclasses import asdict, replace

from netwright.findings import NOWHERE, Finding, Location, finding, suggestion
from netwright.formats import typos


def typo(word, known, at=NOWHERE, code="unknown-field"):
    return finding(code, "worded in any way", at, fix=suggestion(word, known))


def test_a_file_is_corrected_whatever_the_message_says(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("layers:\n- conv: {name: filtrs_a, filtrs: 3}\n")
    fault = typo("filtrs", ["filters", "kernel"], Location(path, 2))
    assert typos.corrected([fault]) == {
        path.resolve(): "layers:\n- conv: {name: filtrs_a, filters: 3}\n"
    }


def test_a_dict_is_corrected_whatever_the_message_says():
    fault = typo("rellu", ["relu"], code="unknown-type")
    assert typos.corrected_types({"layers": ["rellu"]}, [fault]) == {"layers": ["relu"]}


def test_a_suggestion_is_stored_and_compared_as_its_text():
    fault = typo("rellu", ["relu"], code="unknown-type")
    stored = json.loads(json.dumps(asdict(fault)))
    assert list(stored) == ["severity", "code", "layer", "file", "line", "message", "fix"]
    assert stored["fix"] == "did you mean 'relu'?"
    assert {Finding(**stored)} == {fault}


def test_copies_of_a_finding_keep_its_words():
    fault = typo("rellu", ["relu"], code="unknown-type")
    for copy in (replace(fault, layer="a"), pickle.loads(pickle.dumps(fault))):
        assert (copy.fix.unknown, copy.fix.meant) == ("rellu", "relu")
