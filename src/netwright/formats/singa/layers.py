"""The translators of SINGA's layer types, each of which gives one or more native layers."""

from typing import Any

from netwright.findings import input_error, note
from netwright.formats.proto.schema import Message, untyped
from netwright.formats.singa.datasets import DATASET_TYPES
from netwright.formats.singa.params import Owners, translate_params
from netwright.formats.singa.translation import TRANSLATORS, LayerContext, Wiring, translates
from netwright.spec.document import Section
from netwright.spec.layers.plugin import PLUGINS
from netwright.spec.layers.scoring import FLOAT32_CEILING
from netwright.spelling import spelled

_RECURRENT = "belongs to recurrent nets (kBPTT), which are not supported"
_DEPRECATED = "is deprecated, and SINGA's own losses get no labels from it"
_UNSUPPORTED = {
    **dict.fromkeys(["kRBMVis", "kRBMHid"], "belongs to RBMs (kCD), which are not supported"),
    **dict.fromkeys(["kGRU", "kCharRNN", "kCharRNNOutput", "kRNNLabel", "kRNNDummy"], _RECURRENT),
    **dict.fromkeys(["kShardData", "kLMDBData", "kLabel", "kMnist", "kRGBImage"], _DEPRECATED),
}


def refuse_unsupported(layer: Message) -> None:
    """Refuse a layer that cannot be translated, and say why."""
    name = layer["name"]
    kind = layer["type"]
    user_type = layer["user_type"]
    if user_type:
        if user_type not in PLUGINS:
            message = f"user_type '{user_type}' is a C++ user layer, which cannot be run"
            load = spelled(flag="--plugin", python="import it first")
            fix = f"write it as a torch.nn.Module with @netwright.layer('{user_type}'), and {load}"
            raise input_error("unsupported", message, layer.at("user_type"), layer=name, fix=fix)
    elif kind in _UNSUPPORTED:
        is_old = _UNSUPPORTED[kind] == _DEPRECATED
        instead = "use kRecordInput and kImagePreprocess" if is_old else None
        message = f"{kind} {_UNSUPPORTED[kind]}"
        raise input_error("unsupported", message, layer.at("type"), layer=name, fix=instead)
    elif kind not in TRANSLATORS and kind not in DATASET_TYPES:
        raise input_error("missing-field", "it needs a type", layer.location, layer=name)
    elif layer.extensions:
        message = f"{layer.extensions[0].name} belongs to a C++ user layer, which this is not"
        raise input_error("unsupported", message, layer.extensions[0].location, layer=name)
    elif layer["unroll_len"] > 1:
        message = f"unroll_len {_RECURRENT}"
        raise input_error("unsupported", message, layer.at("unroll_len"), layer=name)


def translate_layer(layer: Message, wiring: Wiring, owners: Owners) -> list[Section]:
    """Return the native layers that a layer becomes when it is wired in this way."""
    translator = _plugin if layer["user_type"] else TRANSLATORS[layer["type"]]
    return translator(LayerContext(layer, wiring, owners))


def _with_window(layer: Section, options: Message) -> Section:
    """Give a layer its window. The plain field wins over its `_y` and `_x` forms."""
    for name in ("kernel", "stride", "pad"):
        height, width = (name, name) if name in options else (f"{name}_y", f"{name}_x")
        location = options.at(height if height in options else width)
        layer.put(name, [options[height], options[width]], location)
    return layer


@translates("kConvolution", "kCConvolution", "kCudnnConv")
def _convolution(ctx: LayerContext) -> list[Section]:
    options = ctx.conf["convolution_conf"]
    layer = ctx.make("conv", bias=len(ctx.conf["param"]) > 1)
    if not layer["bias"]:
        ctx.differs("it has no bias param, on which SINGA crashed", ctx.conf.location)
    options.into(layer, filters="num_filters")
    return ctx.with_params(_with_window(layer, options), 1, 2)


@translates("kInnerProduct")
def _inner_product(ctx: LayerContext) -> list[Section]:
    options = ctx.conf["innerproduct_conf"]
    layer = options.into(ctx.make("dense"), units="num_output", transpose="transpose")
    layer["bias"] = options["bias_term"] and len(ctx.conf["param"]) > 1
    ctx.with_params(layer, 1, 2)
    if not options["bias_term"]:
        ctx.differs("bias_term is honoured here; SINGA ignored it", options.at("bias_term"))
        layer["params"].pop("bias", None)
    return [layer]


@translates("kEmbedding")
def _embedding(ctx: LayerContext) -> list[Section]:
    options = ctx.conf["embedding_conf"]
    layer = ctx.make("embedding", flatten=True)
    return ctx.with_params(options.into(layer, entries="vocab_size", units="feature_dim"), 1, 1)


@translates("kOneHot")
def _one_hot(ctx: LayerContext) -> list[Section]:
    return [ctx.conf["onehot_conf"].into(ctx.make("one_hot", flatten=True), entries="vocab_size")]


@translates("kPooling", "kCPooling", "kCudnnPool")
def _pooling(ctx: LayerContext) -> list[Section]:
    options = ctx.conf["pooling_conf"]
    if options["pool"] == "MAX":
        return [_with_window(ctx.make("max_pool"), options)]
    layer = ctx.make("avg_pool", count_padding=ctx.conf["type"] != "kCudnnPool")
    return [_with_window(layer, options)]


@translates("kLRN", "kCudnnLRN")
def _lrn(ctx: LayerContext) -> list[Section]:
    options = ctx.conf["lrn_conf"]
    layer = ctx.make("lrn")
    return [options.into(layer, size="local_size", alpha="alpha", beta="beta", k="knorm")]


@translates("kBM", "kCudnnBM")
def _batch_norm(ctx: LayerContext) -> list[Section]:
    original = "computed nothing" if ctx.conf["type"] == "kBM" else "kept the last batch's"
    message = f"batch norm keeps running statistics here; SINGA's {ctx.conf['type']} {original}"
    ctx.differs(message, ctx.conf.location)
    return ctx.with_params(ctx.make("batch_norm"), 4, 4)


@translates("kReLU", "kSigmoid", "kSTanh", "kActivation", "kCudnnActivation")
def _activation(ctx: LayerContext) -> list[Section]:
    kind = ctx.conf["type"]
    function = ctx.conf["activation_conf"]["type"] if "Activation" in kind else kind[1:].upper()
    if function == "STANH":
        return [ctx.make("tanh", gain=1.7159047, slope=0.66666667)]
    layer = ctx.make(function.lower())
    relu = ctx.conf["relu_conf"]
    if kind == "kReLU" and relu["negative_slope"]:
        relu.into(layer, slope="negative_slope")
        message = "negative_slope is honoured here; SINGA ignored it"
        ctx.differs(message, relu.at("negative_slope"))
    return [layer]


@translates("kDropout")
def _dropout(ctx: LayerContext) -> list[Section]:
    return [ctx.conf["dropout_conf"].into(ctx.make("dropout"), ratio="dropout_ratio")]


@translates("kImagePreprocess")
def _image_preprocess(ctx: LayerContext) -> list[Section]:
    options = ctx.conf["rgbimage_conf"]
    scales = options["scale"] != 1
    crop = ctx.make("crop", suffix=".crop" if scales else "", anchor="top_left")
    options.into(crop, flip="mirror")
    if options["cropsize"]:
        options.into(crop, size="cropsize")
    if options["meanfile"]:
        message = "kImagePreprocess does not use meanfile; store_conf has mean_file"
        note("no-effect", message, options.at("meanfile"), layer=ctx.name)
    scale = options.into(ctx.make("power", [crop["name"]]), scale="scale")
    return [crop, scale] if scales else [crop]


@translates("kSoftmax", "kCudnnSoftmax")
def _softmax(ctx: LayerContext) -> list[Section]:
    options = ctx.conf["softmax_conf"]
    layer = ctx.make("softmax", axis=None, flatten=True)
    if options["num_softmax_per_instance"] != 1:
        message = "num_softmax_per_instance is honoured here; SINGA ignored it"
        ctx.differs(message, options.at("num_softmax_per_instance"))
    return [options.into(layer, groups="num_softmax_per_instance")]


@translates("kSoftmaxLoss", "kCudnnSoftmaxLoss")
def _softmax_loss(ctx: LayerContext) -> list[Section]:
    """Translate a softmax loss. Its name goes to the probabilities, which need no labels."""
    options = ctx.conf["softmaxloss_conf"]
    inputs = ctx.scores_and_labels()
    loss = ctx.make("cross_entropy", inputs, ".value", ceiling=FLOAT32_CEILING)
    layers = [ctx.make("softmax", inputs[:1], axis=None), loss]
    if ctx.conf["type"] == "kCudnnSoftmaxLoss":
        if (options["scale"], options["topk"]) != (1, 1):
            message = "kCudnnSoftmaxLoss ignores scale and topk, here as in SINGA"
            note("no-effect", message, options.location, layer=ctx.name)
        return layers
    if options["scale"] != 1:
        options.into(loss, loss_weight="scale")
    if options["topk"] != 1:
        layers.append(options.into(ctx.make("accuracy", inputs, ".accuracy"), top="topk"))
    return layers


@translates("kEuclideanLoss")
def _euclidean_loss(ctx: LayerContext) -> list[Section]:
    return [ctx.make("squared_error", gradient_scale=0.5, target_gradient=False)]


@translates("kArgSort")
def _arg_sort(ctx: LayerContext) -> list[Section]:
    return [ctx.conf["argsort_conf"].into(ctx.make("top_classes"), top="topk")]


@translates("kAccuracy")
def _accuracy(ctx: LayerContext) -> list[Section]:
    inputs = ctx.scores_and_labels()
    layers = [ctx.make("top_classes", inputs[:1]), ctx.make("accuracy", inputs, ".value")]
    return [ctx.conf["argsort_conf"].into(layer, top="topk") for layer in layers]


@translates("kConcate")
def _concate(ctx: LayerContext) -> list[Section]:
    options = ctx.conf["concate_conf"]
    count = len(ctx.values)
    if options["num_concates"] != count:
        message = f"num_concates is {options['num_concates']}, but it has {count} sources"
        raise ctx.fault(message, options.at("num_concates"))
    return [options.into(ctx.make("concat"), axis="concate_dim")]


@translates("kSlice")
def _slice(ctx: LayerContext) -> list[Section]:
    options = ctx.conf["slice_conf"]
    if not 0 < options["num_slices"] <= 100_000:
        raise ctx.fault("num_slices should be from 1 to 100,000", options.at("num_slices"))
    outputs = [ctx.name, *(f"{ctx.name}.{part}" for part in range(1, options["num_slices"]))]
    return [options.into(ctx.make("slice", outputs=outputs), axis="slice_dim")]


@translates("kSplit", "kBridgeSrc", "kBridgeDst", "kDummy")
def _pass_on(ctx: LayerContext) -> list[Section]:
    dummy = ctx.conf["dummy_conf"]
    if ctx.conf["type"] == "kDummy" and dummy["input"]:
        return [dummy.into(ctx.make("noise"), shape="shape")]
    if ctx.conf["type"] == "kDummy" and dummy["output"]:
        ctx.differs("it sends no gradient back; SINGA's sent noise", dummy.at("output"))
    return [ctx.make("identity")]


@translates("kCSVOutput", "kRecordOutput")
def _output(ctx: LayerContext) -> list[Section]:
    store_conf = ctx.conf["store_conf"]
    as_text = ctx.conf["type"] == "kCSVOutput"
    if not store_conf["path"] or not (as_text or store_conf["backend"] in ("kvfile", "")):
        raise ctx.fault(
            'its store_conf needs a path, and for records "kvfile"', store_conf.location
        )
    inputs = [name for source in ctx.wiring.sources for name in source if name]
    layer = ctx.make("write", inputs, format="csv" if as_text else "kvfile")
    return [store_conf.into(layer, path="path")]


def _plugin(ctx: LayerContext) -> list[Section]:
    """Translate a user's layer, whose options are in extension blocks.

    If nothing reads it, it is wired as a loss is.
    """
    conf = ctx.conf
    inputs = ctx.values
    if not ctx.wiring.is_read:
        inputs[1:] = [source.labels or source.value for source in ctx.wiring.sources[1:]]
    options: dict[str, Any] = {}
    for extension in conf.extensions:
        value = untyped(extension.value)
        options |= value if isinstance(value, dict) else {extension.name.strip("[]"): value}
    layer = conf.into(ctx.make("plugin", inputs, options=options), module="user_type")
    positions = [str(position) for position in range(len(conf["param"]))]
    layer.put("params", translate_params(conf, positions, ctx.owners), conf.at("param"))
    return [layer]
