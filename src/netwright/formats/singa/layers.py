"""Each SINGA layer type as one or more neutral layers."""

from typing import Any

from netwright.findings import input_error, note
from netwright.formats.proto.schema import Message, untyped
from netwright.formats.singa.datasets import DATASET_TYPES
from netwright.formats.singa.params import Owners, translate_params
from netwright.formats.singa.translation import TRANSLATORS, Given, Wiring, translates
from netwright.spec.document import Section
from netwright.spec.layers.plugin import PLUGINS
from netwright.spec.layers.scoring import FLOAT32_CEILING

_RECURRENT = "belongs to recurrent nets (kBPTT), which are not supported"
_DEPRECATED = "is deprecated, and SINGA's own losses get no labels from it"
_UNSUPPORTED = {
    **dict.fromkeys(["kRBMVis", "kRBMHid"], "belongs to RBMs (kCD), which are not supported"),
    **dict.fromkeys(["kGRU", "kCharRNN", "kCharRNNOutput", "kRNNLabel", "kRNNDummy"], _RECURRENT),
    **dict.fromkeys(["kShardData", "kLMDBData", "kLabel", "kMnist", "kRGBImage"], _DEPRECATED),
}


def refuse_unsupported(layer: Message) -> None:
    name, kind, user_type = layer["name"], layer["type"], layer["user_type"]
    if user_type:
        if user_type not in PLUGINS:
            message = f"user_type '{user_type}' is a C++ user layer, which cannot be run"
            fix = (
                f"write it as a torch.nn.Module with @netwright.layer('{user_type}'), and --plugin"
            )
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
        raise input_error(
            "unsupported", f"unroll_len {_RECURRENT}", layer.at("unroll_len"), layer=name
        )


def translate_layer(layer: Message, wiring: Wiring, owners: Owners) -> list[Section]:
    translator = _plugin if layer["user_type"] else TRANSLATORS[layer["type"]]
    return translator(Given(layer, wiring, owners))


def _with_window(layer: Section, options: Message) -> Section:
    """The plain field wins over its `_y` and `_x` forms."""
    for name in ("kernel", "stride", "pad"):
        height, width = (name, name) if name in options else (f"{name}_y", f"{name}_x")
        location = options.at(height if height in options else width)
        layer.put(name, [options[height], options[width]], location)
    return layer


@translates("kConvolution", "kCConvolution", "kCudnnConv")
def _convolution(given: Given) -> list[Section]:
    options = given.conf["convolution_conf"]
    layer = given.make("conv", bias=len(given.conf["param"]) > 1)
    if not layer["bias"]:
        given.differs("it has no bias param, on which SINGA crashed", given.conf.location)
    return given.with_params(
        _with_window(options.into(layer, filters="num_filters"), options), 1, 2
    )


@translates("kInnerProduct")
def _inner_product(given: Given) -> list[Section]:
    options = given.conf["innerproduct_conf"]
    layer = options.into(given.make("dense"), units="num_output", transpose="transpose")
    layer["bias"] = options["bias_term"] and len(given.conf["param"]) > 1
    given.with_params(layer, 1, 2)
    if not options["bias_term"]:
        given.differs("bias_term is honoured here; SINGA ignored it", options.at("bias_term"))
        layer["params"].pop("bias", None)
    return [layer]


@translates("kEmbedding")
def _embedding(given: Given) -> list[Section]:
    options, layer = given.conf["embedding_conf"], given.make("embedding", flatten=True)
    return given.with_params(options.into(layer, entries="vocab_size", units="feature_dim"), 1, 1)


@translates("kOneHot")
def _one_hot(given: Given) -> list[Section]:
    return [
        given.conf["onehot_conf"].into(given.make("one_hot", flatten=True), entries="vocab_size")
    ]


@translates("kPooling", "kCPooling", "kCudnnPool")
def _pooling(given: Given) -> list[Section]:
    options = given.conf["pooling_conf"]
    if options["pool"] == "MAX":
        return [_with_window(given.make("max_pool"), options)]
    layer = given.make("avg_pool", count_padding=given.conf["type"] != "kCudnnPool")
    return [_with_window(layer, options)]


@translates("kLRN", "kCudnnLRN")
def _lrn(given: Given) -> list[Section]:
    options, layer = given.conf["lrn_conf"], given.make("lrn")
    return [options.into(layer, size="local_size", alpha="alpha", beta="beta", k="knorm")]


@translates("kBM", "kCudnnBM")
def _batch_norm(given: Given) -> list[Section]:
    original = "computed nothing" if given.conf["type"] == "kBM" else "kept the last batch's"
    message = f"batch norm keeps running statistics here; SINGA's {given.conf['type']} {original}"
    given.differs(message, given.conf.location)
    return given.with_params(given.make("batch_norm"), 4, 4)


@translates("kReLU", "kSigmoid", "kSTanh", "kActivation", "kCudnnActivation")
def _activation(given: Given) -> list[Section]:
    kind = given.conf["type"]
    function = given.conf["activation_conf"]["type"] if "Activation" in kind else kind[1:].upper()
    if function == "STANH":
        return [given.make("tanh", gain=1.7159047, slope=0.66666667)]
    layer, relu = given.make(function.lower()), given.conf["relu_conf"]
    if kind == "kReLU" and relu["negative_slope"]:
        relu.into(layer, slope="negative_slope")
        given.differs(
            "negative_slope is honoured here; SINGA ignored it", relu.at("negative_slope")
        )
    return [layer]


@translates("kDropout")
def _dropout(given: Given) -> list[Section]:
    return [given.conf["dropout_conf"].into(given.make("dropout"), ratio="dropout_ratio")]


@translates("kImagePreprocess")
def _image_preprocess(given: Given) -> list[Section]:
    options = given.conf["rgbimage_conf"]
    scales = options["scale"] != 1
    crop = given.make("crop", suffix=".crop" if scales else "", anchor="top_left")
    options.into(crop, flip="mirror")
    if options["cropsize"]:
        options.into(crop, size="cropsize")
    if options["meanfile"]:
        message = "kImagePreprocess does not use meanfile; store_conf has mean_file"
        note("no-effect", message, options.at("meanfile"), layer=given.name)
    scale = options.into(given.make("power", [crop["name"]]), scale="scale")
    return [crop, scale] if scales else [crop]


@translates("kSoftmax", "kCudnnSoftmax")
def _softmax(given: Given) -> list[Section]:
    options, layer = given.conf["softmax_conf"], given.make("softmax", axis=None, flatten=True)
    if options["num_softmax_per_instance"] != 1:
        message = "num_softmax_per_instance is honoured here; SINGA ignored it"
        given.differs(message, options.at("num_softmax_per_instance"))
    return [options.into(layer, groups="num_softmax_per_instance")]


@translates("kSoftmaxLoss", "kCudnnSoftmaxLoss")
def _softmax_loss(given: Given) -> list[Section]:
    """The layer's own name goes to the probabilities, which need no labels."""
    options, inputs = given.conf["softmaxloss_conf"], given.scores_and_labels()
    loss = given.make("cross_entropy", inputs, ".value", ceiling=FLOAT32_CEILING)
    layers = [given.make("softmax", inputs[:1], axis=None), loss]
    if given.conf["type"] == "kCudnnSoftmaxLoss":
        if (options["scale"], options["topk"]) != (1, 1):
            message = "kCudnnSoftmaxLoss ignores scale and topk, here as in SINGA"
            note("no-effect", message, options.location, layer=given.name)
        return layers
    if options["scale"] != 1:
        options.into(loss, loss_weight="scale")
    if options["topk"] != 1:
        layers.append(options.into(given.make("accuracy", inputs, ".accuracy"), top="topk"))
    return layers


@translates("kEuclideanLoss")
def _euclidean_loss(given: Given) -> list[Section]:
    return [given.make("squared_error", gradient_scale=0.5, target_gradient=False)]


@translates("kArgSort")
def _arg_sort(given: Given) -> list[Section]:
    return [given.conf["argsort_conf"].into(given.make("top_classes"), top="topk")]


@translates("kAccuracy")
def _accuracy(given: Given) -> list[Section]:
    inputs = given.scores_and_labels()
    layers = [given.make("top_classes", inputs[:1]), given.make("accuracy", inputs, ".value")]
    return [given.conf["argsort_conf"].into(layer, top="topk") for layer in layers]


@translates("kConcate")
def _concate(given: Given) -> list[Section]:
    options, count = given.conf["concate_conf"], len(given.values)
    if options["num_concates"] != count:
        message = f"num_concates is {options['num_concates']}, but it has {count} sources"
        raise given.fault(message, options.at("num_concates"))
    return [options.into(given.make("concat"), axis="concate_dim")]


@translates("kSlice")
def _slice(given: Given) -> list[Section]:
    options = given.conf["slice_conf"]
    if not 0 < options["num_slices"] <= 100_000:
        raise given.fault("num_slices should be from 1 to 100,000", options.at("num_slices"))
    outputs = [given.name, *(f"{given.name}.{part}" for part in range(1, options["num_slices"]))]
    return [options.into(given.make("slice", outputs=outputs), axis="slice_dim")]


@translates("kSplit", "kBridgeSrc", "kBridgeDst", "kDummy")
def _pass_on(given: Given) -> list[Section]:
    dummy = given.conf["dummy_conf"]
    if given.conf["type"] == "kDummy" and dummy["input"]:
        return [dummy.into(given.make("noise"), shape="shape")]
    if given.conf["type"] == "kDummy" and dummy["output"]:
        given.differs("it sends no gradient back; SINGA's sent noise", dummy.at("output"))
    return [given.make("identity")]


@translates("kCSVOutput", "kRecordOutput")
def _output(given: Given) -> list[Section]:
    dataset, as_text = given.conf["store_conf"], given.conf["type"] == "kCSVOutput"
    if not dataset["path"] or not (as_text or dataset["backend"] in ("kvfile", "")):
        raise given.fault('its store_conf needs a path, and for records "kvfile"', dataset.location)
    inputs = [name for source in given.wiring.sources for name in source if name]
    layer = given.make("write", inputs, format="csv" if as_text else "kvfile")
    return [dataset.into(layer, path="path")]


def _plugin(given: Given) -> list[Section]:
    """Extension blocks hold its options. Where nothing reads it, it is wired as a loss is."""
    conf, inputs = given.conf, given.values
    if not given.wiring.is_read:
        inputs[1:] = [source.labels or source.value for source in given.wiring.sources[1:]]
    options: dict[str, Any] = {}
    for extension in conf.extensions:
        value = untyped(extension.value)
        options |= value if isinstance(value, dict) else {extension.name.strip("[]"): value}
    layer = conf.into(given.make("plugin", inputs, options=options), module="user_type")
    positions = [str(position) for position in range(len(conf["param"]))]
    layer.put("params", translate_params(conf, positions, given.owners), conf.at("param"))
    return [layer]
