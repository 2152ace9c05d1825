"""A score is a probability only where the job shows how to get one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CASES, error, image_folder, refused, save_image, write

import netwright

IMAGE = np.zeros((4, 4, 3), np.uint8)
VALUES = np.array([2.0, 1.0, -3.0])
SOFTMAX = np.exp(VALUES) / np.exp(VALUES).sum()
SIGMOID = 1 / (1 + np.exp(-VALUES))
NAMES = ["a", "b", "c"]


def net_ending_in(*layers, values=VALUES, target=None, **job):
    """A net whose dense layer `fc` gives these values for a black image."""
    inputs = {"data": [2, 3, 4, 4], "label": target or [2]}
    head = {"dense": {"units": len(values), "name": "fc"}}
    net = netwright.load({"inputs": inputs, "layers": [head, *layers], **job})
    net.set_weights({"fc.bias": values})
    return net


def loss(kind, source="fc", **fields):
    return {kind: {"from": [source, "label"], **fields}}


@pytest.mark.parametrize(
    ("layers", "job", "want"),
    [
        (["cross_entropy"], {}, SOFTMAX),
        ([{"cross_entropy": {"phases": "train"}}], {}, SOFTMAX),
        (["softmax"], {}, SOFTMAX),
        (["softmax", "flatten", "dropout"], {}, SOFTMAX),
        (["softmax", "log_loss"], {}, SOFTMAX),
        (["top_classes"], {}, SOFTMAX),
        ([], {"classes": NAMES}, SOFTMAX),
        (["sigmoid"], {}, SIGMOID),
        (["sigmoid", "accuracy"], {"classes": NAMES}, SIGMOID),
        ([loss("binary_cross_entropy")], {"target": [2, 3]}, SIGMOID),
        ([], {}, VALUES),
        (["hinge"], {"classes": NAMES}, VALUES),
        (["tanh"], {"classes": NAMES}, np.tanh(VALUES)),
        ([loss("squared_error")], {"target": [2, 3], "classes": NAMES}, VALUES),
        (
            [{"one_hot": {"entries": 3, "from": "label"}}, {"squared_error": ["fc", "one_hot1"]}],
            {},
            VALUES,
        ),
    ],
)
def test_scores_follow_the_loss_and_the_last_layers(layers, job, want):
    (answers,) = net_ending_in(*layers, **job).classify(IMAGE)
    assert [answer["label"] for answer in answers] == [0, 1, 2]
    assert error([answer["score"] for answer in answers], want) < 1e-6


@pytest.mark.parametrize("layers", [["sigmoid"], [loss("binary_cross_entropy")], []])
@pytest.mark.parametrize(("logit", "best"), [(2.0, "dog"), (-2.0, "cat")])
def test_one_output_stands_for_two_classes(layers, logit, best):
    (answers,) = net_ending_in(*layers, values=[logit], classes=["cat", "dog"]).classify(IMAGE)
    assert answers[0]["name"] == best
    assert error([answer["score"] for answer in answers], [SIGMOID[0], 1 - SIGMOID[0]]) < 1e-6


@pytest.mark.parametrize(
    "layers", [[loss("squared_error")], ["sigmoid", loss("squared_error", "sigmoid1")]]
)
def test_a_regression_has_no_classes(layers):
    (fault,) = refused(net_ending_in(*layers, target=[2, 3]).classify, IMAGE)
    assert fault.code == "no-classes" and "infer" in fault.fix


def test_an_autoencoder_has_no_classes():
    net = net_ending_in({"binary_cross_entropy": ["fc", "data"]}, values=np.zeros(48))
    assert refused(net.classify, IMAGE)[0].code == "no-classes"


def test_predict_gives_landmarks_as_they_are(cli):
    net_ending_in().save("net.yaml")
    save_image("a.png", IMAGE)
    assert cli("predict net.yaml a.png --json").json["results"] == [{"fc": VALUES.tolist()}]
    assert "2 1 -3" in cli("predict net.yaml a.png").out
    write("names.txt", "a\nb\nc\n")
    ((best, *_),) = cli("predict net.yaml a.png --names names.txt --json").json["results"]
    assert best == {"label": 0, "name": "a", "score": pytest.approx(SOFTMAX[0])}


def test_a_bad_image_costs_the_others_nothing(cli):
    net_ending_in("softmax").save("net.yaml")
    image_folder(count=3)
    write("images/middle/broken.png", "no image")
    ran = cli("predict net.yaml images gone.png --json", status=2).json
    assert len(ran["pictures"]) == len(ran["results"]) == 3
    blamed = {Path(x["file"]).name for x in ran["findings"] if x["severity"] == "error"}
    assert blamed == {"broken.png", "gone.png"}


def test_a_new_head_goes_before_a_sigmoid(cli):
    net_ending_in("sigmoid").save("net.yaml")
    image_folder()
    job = cli("init images --from net.yaml --json").json["job"]
    assert "sigmoid1" not in netwright.load(job).shapes


def test_the_loss_that_a_gluon_export_is_given_shows_no_classes():
    case = CASES / "mxnet" / "file_gluon_export"
    spec = json.loads((case / "case.json").read_text())
    inputs = dict(np.load(case / "inputs.npz"))

    def scores(**settings):
        shapes = {name: x.shape for name, x in inputs.items()}
        net = netwright.load(
            case / spec["model"], case / spec["weights"], shapes=shapes, settings=settings
        )
        (raw,) = net.infer(IMAGE + 1).values()
        return [answer["score"] for answer in net.classify(IMAGE + 1)[0]], np.sort(raw[0])[::-1]

    assert error(*scores()) == 0
    assert sum(scores(classes=list("abcde"))[0]) == pytest.approx(1)


@netwright.layer("AbsoluteError")
class AbsoluteError(torch.nn.Module):
    def forward(self, x, target):
        return (x - target).abs().mean()


@pytest.mark.parametrize("phases", ["train", ["train", "test"]])
def test_a_plugins_loss_shows_no_logits(phases):
    net = net_ending_in(loss("AbsoluteError", phases=phases), target=[2, 3], classes=NAMES)
    assert [answer["score"] for answer in net.classify(IMAGE)[0]] == VALUES.tolist()


@pytest.mark.parametrize(
    ("kind", "want"),
    [("cross_entropy", SOFTMAX), ("hinge", VALUES), ("binary_cross_entropy", VALUES)],
)
def test_cutting_the_loss_off_makes_no_logits_of_other_scores(kind, want):
    target = [2, 3] if kind.startswith("binary") else [2]
    net_ending_in(loss(kind), target=target, classes=NAMES).save("cut.yaml", outputs=["fc"])
    (answers,) = netwright.load("cut.yaml").classify(IMAGE)
    assert error([answer["score"] for answer in answers], want) < 1e-6
