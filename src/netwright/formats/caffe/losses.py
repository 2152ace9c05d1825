"""Caffe's losses and its accuracy."""

from netwright.formats.caffe import blobs
from netwright.formats.caffe.translation import Given, translates
from netwright.io.files import require
from netwright.spec.document import Section
from netwright.spec.layers.scoring import FLOAT32_CEILING

_DIVISORS = {"VALID": "counted", "FULL": "all", "BATCH_SIZE": "batch", "NONE": "none"}


def _normalized(given: Given, layer: Section, default: str) -> Section:
    options = given.block("loss_param")
    if "normalize" in options:
        default = "VALID" if options["normalize"] else "BATCH_SIZE"
    layer["divisor"] = _DIVISORS[options.get("normalization") or default]
    layer["ignore_label"] = options.get("ignore_label")
    return layer


def _with_probabilities(given: Given, loss: Section) -> list[Section]:
    """A second top holds the softmax."""
    if len(given.tops) != 2:
        return [loss]
    softmax = given.make("softmax")
    softmax.update({"name": f"{given.name}/1", "from": given.bottoms[:1], "axis": loss["axis"]})
    for key in ("outputs", "loss_weight"):
        loss[key], softmax[key] = loss[key][:1], loss[key][1:]
    return [loss, softmax]


@translates("SoftmaxWithLoss")
def _softmax_loss(given: Given) -> list[Section]:
    layer = given.make("cross_entropy", "softmax_param", axis="axis")
    layer["ceiling"] = FLOAT32_CEILING
    return _with_probabilities(given, _normalized(given, layer, "VALID"))


@translates("InfogainLoss")
def _infogain(given: Given) -> list[Section]:
    layer = given.make("infogain", "infogain_loss_param", axis="axis")
    if len(given.bottoms) < 3:
        options = given.require("infogain_loss_param", "source")
        path = require(given.finder.find(options["source"]), options.at("source"))
        layer.put("gains", blobs.read_file(path).ravel().tolist(), options.at("source"))
    return _with_probabilities(given, _normalized(given, layer, "VALID"))


@translates("SigmoidCrossEntropyLoss")
def _sigmoid_loss(given: Given) -> Section:
    return _normalized(given, given.make("binary_cross_entropy"), "BATCH_SIZE")


@translates("MultinomialLogisticLoss")
def _multinomial(given: Given) -> Section:
    return given.make("log_loss")


@translates("EuclideanLoss")
def _euclidean(given: Given) -> Section:
    layer = given.make("squared_error")
    layer["factor"] = 0.5
    return layer


@translates("HingeLoss")
def _hinge(given: Given) -> Section:
    layer = given.make("hinge")
    layer["squared"] = given.block("hinge_loss_param")["norm"] == "L2"
    return layer


@translates("ContrastiveLoss")
def _contrastive(given: Given) -> Section:
    return given.make(
        "contrastive", "contrastive_loss_param", margin="margin", squared_distance="legacy_version"
    )


@translates("Accuracy")
def _accuracy(given: Given) -> Section:
    layer = given.make("accuracy", "accuracy_param", top="top_k", axis="axis")
    layer["ignore_label"] = given.block("accuracy_param").get("ignore_label")
    return layer
