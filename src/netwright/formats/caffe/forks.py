"""The layer types of forks, and users' own."""

from netwright.findings import input_error
from netwright.formats.caffe.translation import Given, renames, translates
from netwright.formats.proto.schema import Message
from netwright.spec.document import Section
from netwright.spec.layers.plugin import PLUGINS

renames("Permute", "permute", "permute_param", order="order")
renames("ShuffleChannel", "shuffle", "shuffle_channel_param", groups="group")

_CODINGS = {"CORNER": "corner", "CENTER_SIZE": "centre_size", "CORNER_SIZE": "corner_size"}


@translates("ReLU6")
def _relu6(given: Given) -> Section:
    if (options := given.block("relu_param"))["negative_slope"]:
        raise given.fault("ReLU6 with a slope is not supported", options.location, "unsupported")
    return given.make("clip")


@translates("Normalize")
def _normalize(given: Given) -> Section:
    layer = given.make("l2_norm", "norm_param", shared="channel_shared", epsilon="eps")
    layer["over"] = "sample" if given.block("norm_param")["across_spatial"] else "channels"
    return given.learning(layer, weight=given.block("norm_param").get("scale_filler"))


@translates("BN")
def _pspnet_batch_norm(given: Given) -> Section:
    options, layer = given.block("bn_param"), given.make("batch_norm", "bn_param", epsilon="eps")
    layer.put("momentum", round(1 - options["momentum"], 12), options.at("momentum"))
    given.learning(layer, weight=options.get("slope_filler"), bias=options.get("bias_filler"))
    if options["frozen"]:
        layer["acts_as"] = "test"
        for settings in layer["params"].values():
            settings["lr_scale"] = 0
    return layer


@translates("Axpy")
def _axpy(given: Given) -> list[Section]:
    """a * x + y, where `a` has one value per sample and channel."""
    if len(given.bottoms) != 3:
        raise given.fault("it needs three bottoms: a, x and y", given.conf.location)
    (a, x, y), scaled = given.bottoms, f"{given.name}/scaled"
    scale = Section(given.conf.location, type="scale", name=scaled, axis=0, bias=False)
    add = given.make("add")
    scale["from"], add["from"] = [x, a], [scaled, y]
    scale["detach"] = [1 - i for i in add["detach"] if i < 2]
    add["detach"] = [1] * (2 in add["detach"])
    return [scale, add]


@translates("Upsample")
def _upsample(given: Given) -> Section:
    if len(given.bottoms) > 1:
        message = "SegNet's Upsample, which undoes a pooling by its mask, is not supported"
        raise given.fault(message, given.conf.at("bottom", 1), "unsupported")
    return given.make("upsample", "upsample_param", factor="scale")


@translates("Interp")
def _interp(given: Given) -> Section:
    options = given.block("interp_param")
    layer = given.make("resize", "interp_param", zoom="zoom_factor", shrink="shrink_factor")
    layer.put("trim", [-options["pad_beg"], -options["pad_end"]], options.at("pad_beg"))
    if "zoom_factor" not in options and "shrink_factor" not in options and len(given.bottoms) == 1:
        given.require("interp_param", "height", "width")
        layer.put("size", [options["height"], options["width"]], options.at("height"))
    return layer


def _pair(options: Message, both: str, stem: str) -> object:
    pair = [options[f"{stem}_h"], options[f"{stem}_w"]]
    return pair if any(pair) else options[both] or None


@translates("PriorBox")
def _prior_box(given: Given) -> Section:
    options, layer = given.require("prior_box_param", "min_size"), given.make("prior_boxes")
    options.into(layer, min_sizes="min_size", max_sizes="max_size", ratios="aspect_ratio")
    options.into(layer, flip="flip", clip="clip", offset="offset", variances="variance")
    layer.update(step=_pair(options, "step", "step"), picture=_pair(options, "img_size", "img"))
    layer["variances"] = layer["variances"] or 0.1
    for key in ("min_sizes", "max_sizes"):  # the fork cuts them to whole pixels
        layer[key] = [size // 1 for size in layer[key]]
    return layer


@translates("DetectionOutput")
def _detection_output(given: Given) -> Section:
    options = given.require("detection_output_param", "num_classes")
    layer = given.make("detections")
    options.into(layer, classes="num_classes", shared_boxes="share_location", clip="clip")
    options.into(layer, background="background_label_id", keep="keep_top_k")
    options["nms_param"].into(layer, overlap="nms_threshold", candidates="top_k", tightening="eta")
    layer.update({key: None for key in ("background", "keep", "candidates") if layer[key] < 0})
    layer["coding"] = _CODINGS[options["code_type"]]
    layer["threshold"] = options.get("confidence_threshold")
    layer["use_variances"] = not options["variance_encoded_in_target"]
    return layer


@translates("Python")
def _python(given: Given) -> Section:
    options = given.require("python_param", "layer")
    if (module := options["layer"]) not in PLUGINS:
        message = f"the Python layer '{module}' needs a plugin of that name"
        fix = f"write it as a torch.nn.Module with @netwright.layer('{module}'), and use --plugin"
        raise input_error("unknown-plugin", message, options.at("layer"), layer=given.name, fix=fix)
    layer = translate_plugin(given)
    layer.update(module=module, loss_weight=layer["loss_weight"] or 0)
    layer["options"] |= {"param_str": options["param_str"]} if "param_str" in options else {}
    return layer


def translate_plugin(given: Given) -> Section:
    layer = given.make("plugin")
    layer.update(module=given.conf["type"], options=dict(given.options))
    return given.learning(layer, **{str(i): None for i in range(len(given.conf["param"]))})
