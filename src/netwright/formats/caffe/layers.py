"""The layer types of Caffe 1.0 and later BVLC, other than its data layers and losses."""

from itertools import chain

from netwright.formats.caffe.params import translate_filler
from netwright.formats.caffe.translation import Given, renames, translates
from netwright.formats.proto.schema import Message
from netwright.spec.document import Section

renames("ReLU", "relu", "relu_param", slope="negative_slope")
renames("ELU", "elu", "elu_param", alpha="alpha")
renames("Sigmoid", "sigmoid")
renames("TanH", "tanh")
renames("AbsVal", "abs")
renames("BNLL", "softplus")
renames("Swish", "silu", "swish_param", slope="beta")
renames("Power", "power", "power_param", power="power", scale="scale", shift="shift")
renames("Threshold", "threshold", "threshold_param", level="threshold")
renames("Softmax", "softmax", "softmax_param", axis="axis")
renames("Split", "identity")
renames("Silence", "discard")
renames("Flatten", "flatten", "flatten_param", axis="axis", end_axis="end_axis")
renames("Tile", "tile", "tile_param", axis="axis", times="tiles")
renames("BatchReindex", "gather")
renames(
    "MVN",
    "standardize",
    "mvn_param",
    divide="normalize_variance",
    across_channels="across_channels",
    epsilon="eps",
)

_POOLS = {"MAX": "max", "AVE": "avg", "STOCHASTIC": "stochastic"}
_WINDOW = {"kernel": ("kernel_size", 0), "stride": ("stride", 1), "pad": ("pad", 0)}
"""The field for all axes, and its default."""
_REDUCTIONS = {"SUM": "sum", "MEAN": "mean", "ASUM": "abs_sum", "SUMSQ": "square_sum"}


def _window(given: Given, layer: Section, options: Message) -> Section:
    for key, (whole, default) in _WINDOW.items():
        height, width = f"{key}_h", f"{key}_w"
        if height in options or width in options:
            if whole in options:
                raise given.fault(f"it has both {whole} and {height} or {width}", options.at(whole))
            layer.put(key, [options[height], options[width]], options.at(height))
        elif whole in options or key != "kernel":
            layer.put(key, options.get(whole, default), options.at(whole))
        else:
            raise given.fault("it needs a kernel_size", options.location, "missing-field")
    return layer


def _sliding(given: Given, kind: str) -> Section:
    options = given.block("convolution_param")
    if options["axis"] != 1:
        raise given.fault(
            "a channel axis other than 1 is not supported", options.at("axis"), "unsupported"
        )
    layer = _window(given, given.make(kind), options)
    layer.put("dilation", options["dilation"] or 1, options.at("dilation"))
    return layer


def _weighted(given: Given, layer: Section, options: Message) -> Section:
    bias = {"bias": options["bias_filler"]} if options["bias_term"] else {}
    return given.learning(
        options.into(layer, bias="bias_term"), weight=options["weight_filler"], **bias
    )


@translates("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution")
def _convolution(given: Given) -> list[Section]:
    """Each further bottom gets a layer of its own, which shares the weights."""
    type_, options = given.conf["type"], given.require("convolution_param", "num_output")
    layer = _sliding(given, "deconv" if type_ == "Deconvolution" else "conv")
    _weighted(given, options.into(layer, filters="num_output", groups="group"), options)
    if "Depthwise" in type_:
        layer.update(depthwise=True, groups=1)
    if not 1 < len(given.bottoms) == len(given.tops):
        return [layer]
    twins = [Section(layer.origin.location).take(layer, layer) for _ in given.bottoms]
    params = layer["params"]
    owners = {role: own.get("share", f"{given.name}.{role}") for role, own in params.items()}
    for i, twin in enumerate(twins):
        twin.update({key: layer[key][i : i + 1] for key in ("from", "outputs", "loss_weight")})
        twin["detach"] = [0] * (i in layer["detach"])
        if i:
            twin["name"] = f"{given.name}@{i + 1}"
            twin["params"] = {role: {"share": owner} for role, owner in owners.items()}
    return twins


@translates("Im2col")
def _im2col(given: Given) -> Section:
    return _sliding(given, "unfold")


@translates("InnerProduct")
def _inner_product(given: Given) -> Section:
    options = given.require("inner_product_param", "num_output")
    layer = options.into(
        given.make("dense"), units="num_output", axis="axis", transpose="transpose"
    )
    return _weighted(given, layer, options)


@translates("Embed")
def _embed(given: Given) -> Section:
    options = given.require("embed_param", "num_output", "input_dim")
    layer = options.into(given.make("embedding"), units="num_output", entries="input_dim")
    return _weighted(given, layer, options)


@translates("Parameter")
def _parameter(given: Given) -> Section:
    layer = given.block("parameter_param")["shape"].into(given.make("variable"), shape="dim")
    return given.learning(layer, weight=None)


@translates("Pooling")
def _pooling(given: Given) -> Section:
    options = given.block("pooling_param")
    mode = _POOLS[options["pool"]]
    if options["global_pooling"]:
        layer = given.make("global_pool")
        layer.put("mode", mode, options.at("pool"))
        return layer
    layer = _window(given, given.make(f"{mode}_pool"), options)
    if options["ceil_mode"] and options["round_mode"] == "CEIL":
        # Caffe drops a window that starts outside only if there is padding.
        is_padded = any(options[name] for name in ("pad", "pad_h", "pad_w"))
        layer.update(rounding="ceil", outside="drop" if is_padded else "refuse")
    return layer


@translates("SPP")
def _spp(given: Given) -> Section:
    layer = given.make("pyramid_pool", "spp_param", levels="pyramid_height", mode="pool")
    layer["mode"] = _POOLS[layer["mode"]]
    return layer


@translates("LRN")
def _lrn(given: Given) -> Section:
    options = given.block("lrn_param")
    layer = given.make("lrn", "lrn_param", size="local_size", alpha="alpha", beta="beta", k="k")
    if options["norm_region"] == "WITHIN_CHANNEL":
        if options["k"] != 1:
            given.ignores("k is not used within a channel", options.at("k"))
        layer.update(within_channel=True, k=1)
    return layer


@translates("BatchNorm")
def _batch_norm(given: Given) -> Section:
    options = given.block("batch_norm_param")
    layer = given.make("batch_norm", "batch_norm_param", epsilon="eps")
    layer.update(affine=False, summed=True)
    fraction = options["moving_average_fraction"]
    layer.put("momentum", round(1 - fraction, 12), options.at("moving_average_fraction"))
    if "use_global_stats" in options:
        layer["acts_as"] = "test" if options["use_global_stats"] else "train"
    if any(param["name"] for param in given.conf["param"]):
        given.learning(layer, mean=None, variance=None, count=None)
    return layer


@translates("Scale")
def _scale(given: Given) -> Section:
    options = given.block("scale_param")
    layer = options.into(given.make("scale"), axis="axis", axes="num_axes", bias="bias_term")
    weight = {"weight": options.get("filler")} if len(given.bottoms) == 1 else {}
    bias = {"bias": options.get("bias_filler")} if options["bias_term"] else {}
    return given.learning(layer, **weight, **bias)


@translates("Bias")
def _bias(given: Given) -> Section:
    layer = given.make("shift", "bias_param", axis="axis", axes="num_axes")
    bias = {"bias": given.block("bias_param").get("filler")} if len(given.bottoms) == 1 else {}
    return given.learning(layer, **bias)


@translates("PReLU")
def _prelu(given: Given) -> Section:
    layer = given.make("prelu", "prelu_param", shared="channel_shared")
    return given.learning(layer, weight=given.block("prelu_param").get("filler"))


@translates("Exp", "Log")
def _exp_or_log(given: Given) -> Section:
    kind = given.conf["type"].lower()
    layer = given.make(kind, f"{kind}_param", base="base", scale="scale", shift="shift")
    layer["base"] = None if layer["base"] == -1 else layer["base"]
    return layer


@translates("Clip")
def _clip(given: Given) -> Section:
    return given.require("clip_param", "min", "max").into(given.make("clip"), low="min", high="max")


@translates("Dropout")
def _dropout(given: Given) -> Section:
    options = given.block("dropout_param")
    if not options["scale_train"]:
        raise given.fault(
            "a fork's scale_train: false is not supported", options.at("scale_train"), "unsupported"
        )
    return options.into(given.make("dropout"), ratio="dropout_ratio")


@translates("Eltwise")
def _eltwise(given: Given) -> Section:
    options = given.block("eltwise_param")
    if options["operation"] == "SUM":
        return options.into(given.make("add"), factors="coeff")
    if options["coeff"]:
        given.ignores(f"coeff is not used by {options['operation']}", options.at("coeff"))
    return given.make("product" if options["operation"] == "PROD" else "maximum")


@translates("Concat")
def _concat(given: Given) -> Section:
    options = given.block("concat_param")
    return options.into(
        given.make("concat"), axis="concat_dim" if "concat_dim" in options else "axis"
    )


@translates("Slice")
def _slice(given: Given) -> Section:
    options = given.block("slice_param")
    axis = "slice_dim" if "slice_dim" in options else "axis"
    return options.into(given.make("slice"), axis=axis, points="slice_point")


@translates("Reshape")
def _reshape(given: Given) -> Section:
    layer = given.make("reshape", "reshape_param", axis="axis", axes="num_axes")
    given.block("reshape_param")["shape"].into(layer, shape="dim")
    return layer


@translates("Crop")
def _crop(given: Given) -> Section:
    layer = given.make("crop_like", "crop_param", axis="axis", offset="offset")
    layer["offset"] = layer["offset"] or 0
    layer["align"] = False if "crop_param" in given.conf else None
    return layer


@translates("Reduction")
def _reduction(given: Given) -> Section:
    layer = given.make("reduce", "reduction_param", mode="operation", axis="axis", factor="coeff")
    layer["mode"] = _REDUCTIONS[layer["mode"]]
    return layer


@translates("ArgMax")
def _arg_max(given: Given) -> Section:
    layer = given.make("arg_max", "argmax_param", top="top_k", values="out_max_val", axis="axis")
    layer["axis"] = given.block("argmax_param").get("axis")
    return layer


@translates("DummyData")
def _dummy_data(given: Given) -> list[Section]:
    """A layer for each top. A single shape or filler serves them all."""
    options, layers = given.block("dummy_data_param"), []
    old = [options[name] for name in ("num", "channels", "height", "width")]
    shapes, fillers = [shape["dim"] for shape in options["shape"]], options["data_filler"]
    counts = {
        len(each) for each in chain([shapes] if shapes else old, [fillers] if fillers else [])
    }
    if not counts <= {1, len(given.tops)}:
        raise given.fault("it needs one shape and filler, or one for each top", options.location)
    for i, top in enumerate(given.tops):
        layer = given.make("fill")
        layer.update(name=f"{given.name}/{i}" if i else given.name, outputs=top)
        layer["loss_weight"] = layer["loss_weight"][i : i + 1]
        layer["shape"] = shapes[i % len(shapes)] if shapes else [n[i % len(n)] for n in old]
        if fillers:
            layer["init"] = translate_filler(fillers[i % len(fillers)])
        layers.append(layer)
    return layers


@translates("HDF5Output")
def _hdf5_output(given: Given) -> Section:
    layer = given.require("hdf5_output_param", "file_name").into(
        given.make("write"), path="file_name"
    )
    layer["format"] = "hdf5"
    return layer
