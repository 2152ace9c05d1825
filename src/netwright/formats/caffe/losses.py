"""Caffe's losses and its accuracy."""

from netwright.formats.caffe import blobs
from netwright.formats.caffe.translation import LayerContext, translates
from netwright.io.files import require
from netwright.spec.document import Section
from netwright.spec.layers.scoring import FLOAT32_CEILING

_DIVISORS = {"VALID": "counted", "FULL": "all", "BATCH_SIZE": "batch", "NONE": "none"}


def _normalized(ctx: LayerContext, layer: Section, default: str) -> Section:
    options = ctx.block("loss_param")
    if "normalize" in options:
        default = "VALID" if options["normalize"] else "BATCH_SIZE"
    layer["divisor"] = _DIVISORS[options.get("normalization") or default]
    layer["ignore_label"] = options.get("ignore_label")
    return layer


def _with_probabilities(ctx: LayerContext, loss: Section) -> list[Section]:
    """Return a loss, and a softmax layer as well if it has a second top, which holds that."""
    if len(ctx.tops) != 2:
        return [loss]
    softmax = ctx.make("softmax")
    softmax.update({"name": f"{ctx.name}/1", "from": ctx.bottoms[:1], "axis": loss["axis"]})
    for key in ("outputs", "loss_weight"):
        loss[key], softmax[key] = loss[key][:1], loss[key][1:]
    return [loss, softmax]


@translates("SoftmaxWithLoss")
def _softmax_loss(ctx: LayerContext) -> list[Section]:
    layer = ctx.make("cross_entropy", "softmax_param", axis="axis")
    layer["ceiling"] = FLOAT32_CEILING
    return _with_probabilities(ctx, _normalized(ctx, layer, "VALID"))


@translates("InfogainLoss")
def _infogain(ctx: LayerContext) -> list[Section]:
    layer = ctx.make("infogain", "infogain_loss_param", axis="axis")
    if len(ctx.bottoms) < 3:
        options = ctx.require("infogain_loss_param", "source")
        path = require(ctx.finder.find(options["source"]), options.at("source"))
        layer.put("gains", blobs.read_file(path).ravel().tolist(), options.at("source"))
    return _with_probabilities(ctx, _normalized(ctx, layer, "VALID"))


@translates("SigmoidCrossEntropyLoss")
def _sigmoid_loss(ctx: LayerContext) -> Section:
    return _normalized(ctx, ctx.make("binary_cross_entropy"), "BATCH_SIZE")


@translates("MultinomialLogisticLoss")
def _multinomial(ctx: LayerContext) -> Section:
    return ctx.make("log_loss")


@translates("EuclideanLoss")
def _euclidean(ctx: LayerContext) -> Section:
    layer = ctx.make("squared_error")
    layer["factor"] = 0.5
    return layer


@translates("HingeLoss")
def _hinge(ctx: LayerContext) -> Section:
    layer = ctx.make("hinge")
    layer["squared"] = ctx.block("hinge_loss_param")["norm"] == "L2"
    return layer


@translates("ContrastiveLoss")
def _contrastive(ctx: LayerContext) -> Section:
    return ctx.make(
        "contrastive", "contrastive_loss_param", margin="margin", squared_distance="legacy_version"
    )


@translates("Accuracy")
def _accuracy(ctx: LayerContext) -> Section:
    layer = ctx.make("accuracy", "accuracy_param", top="top_k", axis="axis")
    layer["ignore_label"] = ctx.block("accuracy_param").get("ignore_label")
    return layer
