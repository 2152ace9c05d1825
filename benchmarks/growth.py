"""How time and memory grow with the size of a net, a list, a dataset and a run.

    python benchmarks/growth.py [WORD...]

Each row runs a command at a usual size and at ten times that. With words, only the rows that have
all of them run. It needs Linux, and 1 GB of temporary files. docs/growth.md has the method.
"""

import argparse
import gc
import io
import json
import multiprocessing
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

import netwright
import netwright.cli.commands.train  # so that no row has to import PyTorch
from netwright.cli.main import run
from netwright.data.datasets import writers
from netwright.data.datasets.arrays import ArrayDataset
from netwright.formats.mxnet import recordio
from netwright.io import hdf5

MEMORY_LIMIT = 256 << 20
"""The number of bytes by which a process may grow while it reads a dataset."""
_CONTEXT = multiprocessing.get_context("fork")
_POLL_SECONDS = 0.01
_SAMPLE_SHAPE = 3, 128, 128
_MONITORED_ROWS = 100


class Inputs(NamedTuple):
    """One kind of input whose size grows, and the commands to measure on it."""

    name: str
    write: Callable[[int], None]
    """Writes the inputs of one size into the working folder."""
    warm_up: int
    """The size to warm up on."""
    usual: int
    commands: dict[str, str]
    is_capped: bool = False
    """Whether the commands run under `MEMORY_LIMIT`."""


# Nets: residual units of five layers, with 4 channels of 8 x 8.


def native_net(layers: int) -> str:
    unit = "  - residual: [conv: {filters: 4, bias: false}, batch_norm, relu, conv: 4]\n"
    start = "netwright: 1\ndata: {train: '', shape: [3, 8, 8], batch: 8}\nlayers:\n  - conv: 4\n"
    return start + unit * (layers // 5) + "  - dense: 2\n  - cross_entropy\n"


def caffe_net(layers: int) -> str:
    def layer(kind: str, top: str, *bottoms: str, more: str = "") -> str:
        wires = "".join(f'bottom: "{bottom}" ' for bottom in bottoms)
        return f'layer {{ name: "{top}" type: "{kind}" {wires}top: "{top}" {more} }}\n'

    conv = "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }"
    data_param = 'top: "label" data_param { source: "train_lmdb" batch_size: 8 backend: LMDB }'
    text = [layer("Data", "data", more=data_param), layer("Convolution", "x0", "data", more=conv)]
    for n in range(1, last := layers // 5 + 1):
        text += [
            layer("Convolution", f"a{n}", f"x{n - 1}", more=conv),
            layer("BatchNorm", f"b{n}", f"a{n}"),
            layer("ReLU", f"c{n}", f"b{n}"),
            layer("Convolution", f"d{n}", f"c{n}", more=conv),
            layer("Eltwise", f"x{n}", f"x{n - 1}", f"d{n}"),
        ]
    dense = "inner_product_param { num_output: 2 }"
    text += [layer("InnerProduct", "scores", f"x{last - 1}", more=dense)]
    return "".join([*text, layer("SoftmaxWithLoss", "loss", "scores", "label")])


def darknet_net(layers: int) -> str:
    conv = "[convolutional]\nfilters=4\nsize=3\npad=1\nbatch_normalize={}\nactivation={}\n".format
    unit = conv(1, "relu") + conv(0, "linear") + "[shortcut]\nfrom=-3\n"
    start = "[net]\nbatch=8\nchannels=3\nheight=8\nwidth=8\n" + conv(0, "linear")
    return start + unit * (layers // 5) + "[connected]\noutput=2\nactivation=linear\n[softmax]\n"


def mxnet_net(layers: int) -> str:
    nodes: list[dict[str, Any]] = []

    def node(op: str, *inputs: int, roles: str = "", name: str = "", **attrs: str) -> int:
        name = name or f"node{len(nodes)}"
        inputs += tuple(node("null", name=f"{name}_{role}") for role in roles.split())
        nodes.append({"op": op, "name": name, "attrs": attrs, "inputs": [[i, 0] for i in inputs]})
        return len(nodes) - 1

    conv = partial(
        node, "Convolution", roles="weight bias", num_filter="4", kernel="(3, 3)", pad="(1, 1)"
    )
    x = conv(node("null", name="data", __shape__="(8, 3, 8, 8)"))
    for _ in range(layers // 5):
        y = node("BatchNorm", conv(x), roles="gamma beta moving_mean moving_var")
        x = node("elemwise_add", x, conv(node("Activation", y, act_type="relu")))
    x = node("FullyConnected", x, roles="weight bias", num_hidden="2")
    x = node("SoftmaxOutput", x, roles="label", name="softmax")
    return json.dumps({"nodes": nodes, "heads": [[x, 0]]}, indent=1)


def singa_net(layers: int) -> str:
    """Return a chain of convolutions and ReLUs, since SINGA has no layer that adds."""
    store_conf = 'path: "train.bin" backend: "kvfile" batchsize: 8 shape: 3 shape: 8 shape: 8'
    text = [f'layer {{ name: "x0" type: kRecordInput store_conf {{ {store_conf} }} }}']

    def layer(kind: str, more: str = "", roles: str = "") -> None:
        n = len(text)
        more += "".join(f' param {{ name: "{role}{n}" }}' for role in roles)
        text.append(f'layer {{ name: "x{n}" type: {kind} srclayers: "x{n - 1}" {more} }}')

    for _ in range(layers // 2):
        layer("kConvolution", "convolution_conf { num_filters: 4 kernel: 3 pad: 1 }", "wb")
        layer("kReLU")
    layer("kInnerProduct", "innerproduct_conf { num_output: 2 }", "wb")
    layer("kSoftmaxLoss", 'srclayers: "x0"')
    learning_rate = "learning_rate { type: kFixed base_lr: 0.01 }"
    solver = f"train_one_batch {{ alg: kBP }} updater {{ type: kSGD {learning_rate} }}"
    return "\n".join(['name: "net" train_steps: 5', solver, "neuralnet {", *text, "}"])


NETS = {
    "native": (native_net, "net.yaml", "net.safetensors"),
    "Caffe": (caffe_net, "net.prototxt", "net.caffemodel"),
    "Darknet": (darknet_net, "net.cfg", "net.weights"),
    "MXNet": (mxnet_net, "net.json", "net.params"),
    "SINGA": (singa_net, "net.conf", "net.ckpt"),
}


def write_datasets() -> None:
    dataset = _noise(16, (3, 8, 8))
    writers.pack_kvfile(dataset, range(len(dataset)), Path("train.bin"))
    writers.pack_lmdb(dataset, range(len(dataset)), Path("train_lmdb"))
    cv2.imwrite("image.png", dataset.image(0))


def write_net(dialect: str, layers: int) -> None:
    """Write a net with its data, and weights that keep the signal's size at any depth."""
    text, file, weights = NETS[dialect]
    random = np.random.default_rng(0)
    write_datasets()
    Path(file).write_text(text(layers))
    net = netwright.load(file, engine="reference")
    arrays = net.weights()
    for name, array in arrays.items():
        if array.ndim > 1:
            array[:] = random.normal(0, 1e-4, array.shape)
        if array.ndim == 4 and (dialect == "SINGA" or array.shape[1] == 3):
            array[:, :, 1, 1] += np.eye(*array.shape[:2])
        if name.endswith(("variance", "count")):
            array[:] = 1
    net.set_weights(arrays)
    net.save(weights)


def nets() -> Iterator[Inputs]:
    """Yield each dialect's net. Past its reader and its weights, a net is the same in all."""
    for dialect, (_, file, weights) in NETS.items():
        model = f"{file} --weights {weights}"
        job = f"{model} --set data.train.source=train.bin --set solver.lr=1e-9"
        suffix = ".yaml" if dialect == "native" else Path(weights).suffix
        commands = {
            "predict": f"predict {model} image.png",
            f"convert to {suffix}": f"convert {model} out{suffix}",
        }
        if dialect == "native":
            commands["convert to .onnx"] = f"convert {model} out.onnx"
            commands |= {"show": f"show {file}", "check": f"check {job}"}
        if dialect in ("native", "Caffe"):
            commands["train 5 steps"] = f"train {job} --steps 5"
        yield Inputs(f"{dialect} layers", partial(write_net, dialect), 30, 150, commands)


# Data and runs, under a net that costs next to nothing.


def write_job(source: str, shape: tuple[int, ...], batch: int = 100, **solver: Any) -> None:
    data = {"train": source, "shape": shape, "batch": batch, "std": 255}
    data |= {"labels": "labels.npy"} if source.endswith((".npy", ".idx")) else {}
    layers = ["global_pool", {"dense": 2}, "cross_entropy"]
    Path("job.yaml").write_text(json.dumps({"data": data, "layers": layers, "solver": solver}))


def _noise(count: int, shape: tuple[int, ...]) -> ArrayDataset:
    values = np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)
    return ArrayDataset(Path("noise"), values, np.arange(count) % 2, shape)


def write_list(lines: int) -> None:
    """Write an image list whose lines share 100 images, and a one-step run to predict with."""
    dataset = _noise(100, (3, 8, 8))
    names = [f"images/n01440764_{number:05}.png" for number in range(len(dataset))]
    Path("images").mkdir()
    for number, name in enumerate(names):
        cv2.imwrite(name, dataset.image(number))
    write_job("train.txt", dataset.shape)
    Path("train.txt").write_text(f"{names[0]} 0\n")
    _run("train job.yaml --steps 1 --out run")
    with Path("train.txt").open("w") as file:
        file.writelines(f"{names[line % len(names)]} {line % 2}\n" for line in range(lines))


def write_dataset(kind: str, samples: int) -> None:
    dataset = _noise(100, _SAMPLE_SHAPE)
    indices = np.arange(samples) % len(dataset)
    path = Path(f"train.{kind}")
    write_job(path.name, _SAMPLE_SHAPE, epochs=1)
    if kind in ("lmdb", "kvfile"):
        writers.PACKERS[kind](dataset, indices.tolist(), path)
    elif kind == "recordio":  # as BMP files, which are quick to decode
        with path.open("wb") as file:
            for number, index in enumerate(indices.tolist()):
                image = cv2.imencode(".bmp", dataset.image(index))[1].tobytes()
                recordio.append_image(file, number, dataset.label(index), image)
    elif kind == "h5":
        hdf5.write(path, dict(zip(("data", "label"), dataset.read(indices), strict=True)))
    else:
        values, labels = dataset.read(indices)
        np.save("labels.npy", labels)
        with path.open("wb") as file:
            if kind == "idx":
                file.write(b"\0\0\x08\x04" + np.array(values.shape, ">u4").tobytes())
                values.tofile(file)
            else:
                np.save(file, values)


def write_steps(steps: int) -> None:
    dataset = _noise(1000, (3, 1, 1))
    writers.pack_kvfile(dataset, range(len(dataset)), Path("train.bin"))
    write_job("train.bin", dataset.shape, batch=2, steps=steps, log=1, checkpoint=100)


def write_logs(steps: int) -> None:
    """Write a run at this step, which has logged every step, and 100 tensors at every 20th."""
    write_steps(steps + 1)
    _run(f"train job.yaml --out run --set solver.first_step={steps - 1} --steps {steps}")
    losses = np.random.default_rng(0).random(steps).tolist()
    with Path("run/metrics.jsonl").open("w") as file:
        for step, loss in enumerate(losses, 1):
            print(json.dumps({"step": step, "phase": "train", "loss": loss, "lr": 0.01}), file=file)
    with Path("run/monitor.jsonl").open("w") as file:
        for step, loss in list(enumerate(losses))[::20]:
            numbers = json.dumps(dict.fromkeys(("mean_abs", "max_abs", "zeros"), loss))[1:]
            for name in (f'"conv{row}"' for row in range(_MONITORED_ROWS)):
                start = f'"step": {step}, "kind": "output", "layer": {name}, "name": {name}'
                file.write(f"{{{start}, {numbers}\n")


def all_inputs() -> Iterator[Inputs]:
    yield from nets()
    commands = {
        "check": "check job.yaml",
        "train 5 steps": "train job.yaml --steps 5",
        "predict": "predict run images/n01440764_00000.png",
    }
    yield Inputs("lines of a list", write_list, 100, 100_000, commands)
    for kind in ("lmdb", "kvfile", "recordio", "h5", "npy", "idx"):
        commands = {"train an epoch": "train job.yaml"}
        yield Inputs(f"{kind} records", partial(write_dataset, kind), 200, 2000, commands, True)
    commands = {"report": "report run", "resume": "train run --resume"}
    yield Inputs("logged steps", write_logs, 100, 10_000, commands)
    yield Inputs("steps to take", write_steps, 100, 1000, {"train": "train job.yaml"})


# Measuring.


def _run(line: str) -> None:
    errors = io.StringIO()
    with Path("out.log").open("w") as log, redirect_stdout(log), redirect_stderr(errors):
        status = run([*line.split(), "--threads", "1"])
    if status:
        sys.exit(f"`netwright {line}` ended with {status}:\n{errors.getvalue()}")


def _memory_status(field: str, process: int | str = "self") -> int:
    """Return a memory field of a process's status, in bytes."""
    match = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(match[1]) if match else 0


def _serve(line: str, folders: list[Path], is_capped: bool, pipe: Connection) -> None:
    """Send the CPU seconds of the command in each folder, and the memory that it leaves."""
    for folder in folders:
        with chdir(folder):
            start = time.process_time()
            _run(line)
            seconds = time.process_time() - start
        gc.collect()
        if is_capped and folder == folders[0]:
            resource.setrlimit(resource.RLIMIT_DATA, [_memory_status("VmData") + MEMORY_LIMIT] * 2)
        pipe.send((seconds, _memory_status("RssAnon")))


def measure(line: str, folders: list[Path], is_capped: bool) -> list[tuple[float, float]]:
    """Return the CPU seconds and peak MB for each folder but the first, which is the baseline."""
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_serve, args=(line, folders, is_capped, theirs))
    process.start()
    theirs.close()
    _, base = ours.recv()
    figures = []
    for _ in folders[1:]:
        peak = base
        while not ours.poll(_POLL_SECONDS):
            peak = max(peak, _memory_status("RssAnon", process.pid))
        figures.append((ours.recv()[0], (peak - base) / 1e6))
    process.join()
    return figures


def write_inputs(inputs: Inputs, parent: Path) -> list[Path]:
    """Write the three sizes in a subprocess, so that no command can reuse its freed memory."""
    sizes = inputs.warm_up, inputs.usual, 10 * inputs.usual
    folders = [parent / str(size) for size in sizes]

    def write() -> None:
        for size, folder in zip(sizes, folders, strict=True):
            folder.mkdir()
            with chdir(folder):
                inputs.write(size)

    process = _CONTEXT.Process(target=write)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"the inputs for '{inputs.name}' could not be written")
    return folders


def main(words: list[str]) -> None:
    print("| 1x | command | CPU s, 1x | 10x | ratio | MB, 1x | 10x | ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    gc.freeze()  # or each fork's collector would walk, and so copy, all that the imports made
    for inputs in all_inputs():
        size = f"{inputs.usual:,} {inputs.name}"
        names = [n for n in inputs.commands if all(word in f"{size} {n}" for word in words)]
        with tempfile.TemporaryDirectory() as parent:
            folders = write_inputs(inputs, Path(parent)) if names else []
            for name in names:
                figures = measure(inputs.commands[name], folders, inputs.is_capped)
                (short, long), (small, large) = zip(*figures, strict=True)
                growth = f"{large / small:.1f}" if small >= 1 else ""
                cells = f"{short:.2f} | {long:.2f} | {long / short:.1f} | {small:.0f} | {large:.0f}"
                print(f"| {size} | {name} | {cells} | {growth} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the rows that have all of these")
    main(parser.parse_args().words)
