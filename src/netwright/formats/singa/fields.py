"""The fields of a job.conf: those of 0.3.0, 0.2.0 and the commits shortly before, together."""

from netwright.formats.proto.schema import EXTENSIONS, Enum, Required, Table


def _numbered(first: int, names: str) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split(), first)}


LAYER_TYPES = {
    **_numbered(100, "kCSVInput kImagePreprocess kPrefetch kRecordInput"),
    **_numbered(190, "kLMDBData kLabel kMnist kRGBImage kShardData kCharRNN kRNNLabel kOneHot"),
    **_numbered(201, "kConvolution kCConvolution kDropout kDummy kInnerProduct kLRN kPooling"),
    **_numbered(208, "kCPooling kRBMHid kRBMVis kReLU kSTanh kSigmoid kSoftmax kGRU kEmbedding"),
    **_numbered(217, "kActivation kBM"),
    **_numbered(250, "kCudnnConv kCudnnPool kCudnnLRN kCudnnSoftmax kCudnnActivation kCudnnBM"),
    **_numbered(300, "kEuclideanLoss kSoftmaxLoss"),
    **_numbered(350, "kCudnnSoftmaxLoss"),
    **_numbered(400, "kAccuracy kArgSort kCSVOutput kRecordOutput kCharRNNOutput"),
    **_numbered(500, "kBridgeDst kBridgeSrc kConcate kSlice kSplit kRNNDummy"),
    "kUserLayer": 600,
}
_UPDATERS = _numbered(1, "kSGD kAdaGrad kRMSProp kNesterov kAdaDelta kAdam kAdamMax")
_RATES = _numbered(0, "kFixed kInverseT kInverse kExponential kLinear kStep kFixedStep")
_INITS = {
    **_numbered(0, "kConstant kGaussian kUniform"),
    **_numbered(4, "kGaussianSqrtFanIn kUniformSqrtFanIn kUniformSqrtFanInOut"),
}
_FLAGS = "kTrain kVal kTest kPositive kNegative kForward kBackward kLoss kDeploy kAggGrad"
_PHASE = Enum({"kUnknown": 0} | {name: 1 << bit for bit, name in enumerate(_FLAGS.split())})
_UNROLLING = "kUnrollOneToOne kUnrollOneToAll kUnrollFirstToLast kUnrollCustomized"


def _user_typed(names: dict[str, int], user: str, number: int) -> Table:
    """Return a `type` with no usable default, and the fields that name C++ code in its place."""
    return {"type": Enum(names | {user: number}, user), "user_type": "", EXTENSIONS: True}


def _window(stride: int) -> Table:
    sizes = {"kernel": 3, "pad": 0, "stride": stride}
    return {name + axis: size for name, size in sizes.items() for axis in ("", "_x", "_y")}


_PARAM: Table = {
    **_user_typed({"kUser": 103}, "kParam", 0),
    "name": "",
    "init": {
        **_user_typed(_INITS, "kUserInit", 101),
        **{"value": 1.0, "mean": 0.0, "std": 1.0, "low": -1.0, "high": 1.0},
    },
    "lr_scale": 1.0,
    "wd_scale": 1.0,
    "share_from": "",
    **{"id": 0, "owner": -1, "partition_dim": 0, "shape": [0]},
}

_OLD_DATASET: Table = {"path": Required(""), "batchsize": Required(0), "random_skip": 0}
_LAYER: Table = {
    **_user_typed(LAYER_TYPES, "kUserLayer", 600),
    "name": Required(""),
    "srclayers": [""],
    "param": [_PARAM],
    "include": [_PHASE],
    "exclude": [_PHASE],
    "share_src_blobs": False,
    **{"unroll_len": 1, "unroll_index": 0, "shift": [0]},
    "unroll_conn_type": [Enum(_numbered(1, _UNROLLING))],
    **{"partition_dim": -1, "partition_id": 0, "num_partitions": 1},
    "store_conf": {
        **{"backend": "", "path": "", "separator": ",", "batchsize": [0], "shape": [0]},
        **{"mean_file": "", "std_file": "", "mean_value": 0.0, "std_value": 1.0},
        **{"encoded": False, "random_skip": 0, "has_label": True, "prefetching": False},
    },
    "lmdbdata_conf": _OLD_DATASET,
    "sharddata_conf": _OLD_DATASET,
    "mnist_conf": {
        **{"norm_a": Required(1.0), "norm_b": Required(0.0)},
        **{"kernel": 0, "resize": 0, "elastic_freq": 0},
        **dict.fromkeys(["sigma", "alpha", "beta", "gamma"], 0.0),
    },
    "rgbimage_conf": {"scale": 1.0, "cropsize": 0, "mirror": False, "meanfile": ""},
    "char_rnn_conf": {"path": "", "vocab_path": "", "unroll_len": 50, "batchsize": 1},
    "onehot_conf": {"vocab_size": 0},
    "activation_conf": {"type": Enum(_numbered(1, "RELU SIGMOID TANH STANH"), "RELU")},
    "convolution_conf": {"num_filters": 0, "workspace_byte_limit": 512, **_window(stride=1)},
    "dropout_conf": {"dropout_ratio": 0.5},
    "dummy_conf": {"input": False, "output": False, "shape": [0]},
    "innerproduct_conf": {"num_output": Required(0), "bias_term": True, "transpose": False},
    "lrn_conf": {"local_size": Required(5), "alpha": 1.0, "beta": 0.75, "knorm": 1.0},
    "pooling_conf": {"pool": Enum(_numbered(0, "MAX AVG"), "MAX"), **_window(stride=2)},
    "rbm_conf": {"hdim": Required(0), "bias_term": True, "gaussian": False},
    "relu_conf": {"negative_slope": 0.0},
    "softmax_conf": {"num_softmax_per_instance": 1},
    "gru_conf": {"dim_hidden": Required(0), "bias_term": True},
    "embedding_conf": {"vocab_size": 0, "feature_dim": 100},
    "bm_conf": {},
    "softmaxloss_conf": {"topk": 1, "scale": 1.0},
    "argsort_conf": {"topk": 1},
    "concate_conf": {"concate_dim": 0, "num_concates": 1},
    "slice_conf": {"slice_dim": 0, "num_slices": 1},
    "split_conf": {"num_splits": 1},
    "rnn_dummy_conf": {
        **{"dynamic_srclayer": "", "shape": [0]},
        **{"integer": False, "low": 0.0, "high": 0.0},
    },
}
_LAYER["prefetch_conf"] = {"sublayers": [_LAYER]}

_BETAS: Table = {"beta1": Required(0.9), "beta2": Required(0.999)}
_UPDATER: Table = {
    **_user_typed(_UPDATERS, "kUserUpdater", 105),
    **{"momentum": 0.0, "weight_decay": 0.0, "delta": 1e-8, "clip_low": 0.0, "clip_high": 0.0},
    "rmsprop_conf": {"rho": Required(0.0)},
    "adadelta_conf": {"rho": Required(0.9)},
    "adam_conf": _BETAS,
    "adammax_conf": _BETAS,
    "learning_rate": {
        **_user_typed(_RATES, "kUserChange", 100),
        "base_lr": 0.01,
        "fixedstep_conf": {"step": [0], "step_lr": [0.0]},
        "step_conf": {"gamma": Required(1.0), "change_freq": Required(0)},
        "linear_conf": {"final_lr": Required(0.0), "change_freq": Required(0)},
        "exponential_conf": {"change_freq": Required(0)},
        "inverse_conf": {"gamma": Required(1.0), "pow": Required(0.0)},
        "inverset_conf": {"final_lr": Required(0.0)},
    },
}

JOB: Table = {
    EXTENSIONS: True,
    "name": "",
    "neuralnet": {
        **{"layer": [_LAYER], "layer_group": [{"layer": [_LAYER]}]},
        **{"partition_dim": 0, "unroll_len": 1},
    },
    "train_one_batch": {
        EXTENSIONS: True,
        "alg": Enum({**_numbered(1, "kBP kCD kBPTT"), "kUserAlg": 104}, "kUserAlg"),
        "user_alg": "",
        "cd_conf": {"cd_k": 1},
    },
    "updater": _UPDATER,
    "cluster": {
        **{f"n{role}_groups": 1 for role in ("worker", "server")},
        **{f"n{role}s_per_{of}": 1 for role in ("worker", "server") for of in ("group", "procs")},
        **{"workspace": "", "server_worker_separate": False, "sync_freq": 1},
        **{"start_port": 6723, "share_memory": True, "poll_time": 100},
    },
    **{f"{action}_steps": 0 for action in ("train", "test", "validate", "warmup")},
    **{
        f"{action}_{when}": 0
        for action in ("disp", "test", "validate", "checkpoint")
        for when in ("freq", "after")
    },
    **{"gpu": [0], "checkpoint_path": [""], "debug": False, "reset_param_version": True},
    **{"num_openblas_threads": 1, "resume": False, "step": 0, "id": -1},
}
