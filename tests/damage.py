"""A valid file of each binary format with its reader, and seeded ways to damage it."""

import gzip
import io
import json
import shutil
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from helpers import CASES, ROOT, noise, small_job, stripes

import netwright
from netwright.data.containers import lmdb
from netwright.data.datasets import writers
from netwright.data.datasets.sources import open_dataset
from netwright.data.images import decoding, resizing, statistics
from netwright.formats import dialects
from netwright.formats.caffe import solverstate
from netwright.formats.caffe.wire import Datum
from netwright.formats.native import tensors
from netwright.formats.native.folder import RunFolder
from netwright.io import hdf5
from netwright.model.opening import open_model
from netwright.model.weights import InitialWeights
from netwright.report.page import render
from netwright.spec.data_source import DataSource, Preprocess

_EDGES = [0, 1, 2**7, 2**8 - 1, 2**15, 2**16 - 1, 2**24, 2**30, 2**31 - 1, 2**31, 2**32 - 1]
_EDGES += [2**32, 2**40, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
_ODD_VALUES = [None, True, -1, 0, 2**63, 10**400, 1e308, float("nan"), float("inf"), "", "\0\ud800"]
_ODD_VALUES += [[], [[1]], [-1, 2**40], {}, {"": None}, json.loads("[" * 500 + "]" * 500)]


def in_bytes(data, random):
    """Apply one to three of: a cut, a gap, a repeat, zeros, a flipped bit, an extreme number."""
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        reach = random.choice([32, 256, len(data)])  # lengths and shapes are near the ends
        at = random.randrange(min(reach, len(data)) or 1)
        at = max(len(data) - 1 - at, 0) if random.random() < 0.25 else at
        length = random.choice([1, 2, 4, 8, 64, 4096])
        number = random.choice(_EDGES)
        match random.randrange(9):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[at : at + length]
            case 3:
                data[at : at + length] = bytes(len(data[at : at + length]))
            case 4:
                data[at : at + 1] = varint(number)
            case 5 | 6:
                order = random.choice("<>") + random.choice("HIQ")
                word = struct.pack(order, number % 256 ** struct.calcsize(order))
                at -= at % len(word) * random.randrange(2)
                data[at : at + len(word)] = word
            case _ if data:
                data[at] ^= 1 << random.randrange(8)
    return bytes(data)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def in_values(value, random):
    """Return parsed JSON with one of its parts dropped or replaced."""
    if not (value and isinstance(value, dict | list)) or random.random() < 0.05:
        return random.choice(_ODD_VALUES)
    key = random.choice([*value] if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    value[key] = in_values(value[key], random)
    if random.random() < 0.1:
        del value[key]
    return value


def in_json(data, random):
    """Damage a JSON file's values, or now and then its syntax."""
    if random.random() < 0.2:
        return random.choice([in_bytes(data, random), b"[" * 100_000])
    return json.dumps(in_values(json.loads(data), random)).encode()


def in_lines(data, random):
    """Damage one line of a JSON Lines file."""
    lines = data.splitlines()
    at = random.randrange(len(lines))
    lines[at] = in_json(lines[at], random)
    return b"\n".join([*lines, b""])


def in_header(data, random):
    """Damage a safetensors header: its entries, or netwright's metadata."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if random.random() < 0.2:
        header = in_values(header, random)
    else:
        metadata = in_json(header["__metadata__"]["netwright"].encode(), random)
        header["__metadata__"]["netwright"] = metadata.decode(errors="replace")
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[end:]


def in_gzip(data, random):
    """Damage the content of a gzip file, and keep its checksum valid."""
    return gzip.compress(in_bytes(gzip.decompress(data), random))


def in_zip(data, random):
    """Damage one member of a ZIP file, and keep its checksum valid."""
    new = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(new, "w") as out:
        chosen = random.choice(old.namelist())
        for name in old.namelist():
            member = old.read(name)
            out.writestr(name, in_bytes(member, random) if name == chosen else member)
    return new.getvalue()


class Sample(NamedTuple):
    """The valid files of a format, the function that reads them, and the ways to damage them."""

    files: list[Path]
    read: Callable[[], object]
    damages: tuple[Callable, ...] = (in_bytes,)


def _net(kind="conv"):
    layers = [{kind: {"filters": 2, "bias": False}}, "batch_norm", {"dense": 2}, "cross_entropy"]
    model = open_model({"inputs": {"x": [1, 1, 3, 3], "label": None}, "layers": layers}, "train")
    return model, InitialWeights(model).arrays()


def _loading(model, path, read=dialects.read_weights):
    return lambda: InitialWeights(model).add(read(path, model.layout), path)


def _weights(suffix):
    model, arrays = _net()
    path = Path(f"w{suffix}")
    dialects.WEIGHT_WRITERS[suffix](path, arrays, model.layout)
    return Sample([path], _loading(model, path))


def _one_bit():
    model, arrays = _net("binary_conv")
    path = Path("w")
    tensors.write_weights(path, arrays, model.layout, one_bit=True)
    return Sample([path], _loading(model, path), (in_bytes, in_header))


def _solverstate(suffix):
    model, arrays = _net()
    weights = Path("w.caffemodel")
    path = Path(f"state{suffix}")
    dialects.WEIGHT_WRITERS[weights.suffix](weights, arrays, model.layout)
    solverstate.write(path, weights, 5, [arrays], model.layout, 0)
    return Sample([path], _loading(model, path, dialects.read_checkpoint))


def _run():
    job = small_job(steps=2, log=1, check=False, on_fault="rollback", precision="fp16")
    job["layers"] = [{"dense": 3}, "cross_entropy"]
    netwright.Trainer(job, engine="reference", monitor=1, out="run").run()
    return job, RunFolder(Path("run"))


def _checkpoint():
    job, run = _run()
    path = run.checkpoints()[0]

    def read():
        netwright.Trainer(job, resume=path, engine="reference").step()

    return Sample([path], read, (in_header,))


def _settings():
    job, run = _run()
    return Sample([run.settings], lambda: netwright.Trainer(job, resume=run.path), (in_json,))


def _report(*names, damage):
    run = _run()[1]
    run.findings.write_text(json.dumps({"severity": "note", "code": "a", "message": "b"}))
    return Sample([run.path / name for name in names], lambda: render(run), (damage,))


def _dataset(source, files=None, damages=(in_bytes,), **fields):
    def read():
        dataset = open_dataset(DataSource(source=source, **fields))
        dataset.read(np.unique(np.linspace(0, min(len(dataset), 2**50) - 1, 12).astype(int)))

    return Sample(files or [Path(source)], read, damages)


def _numpy(save, *damages):
    values, labels = stripes(3)
    save("a.npz", data=values, label=labels)
    return _dataset("a.npz", damages=(in_bytes, *damages))


def _npy():
    np.save("a.npy", stripes(3)[0])
    return _dataset("a.npy", labelled=False)


def _idx(pack, *damages):
    Path("a").write_bytes(pack(struct.pack(">4I", 0x803, 3, 8, 8) + stripes(3)[0].tobytes()))
    return _dataset("a", damages=(in_bytes, *damages), labelled=False)


def _packed(kind):
    _numpy(np.savez)
    writers.PACKERS[kind](open_dataset(DataSource(source="a.npz")), range(3), Path("store"))
    return _dataset("store")


def _lmdb():
    datum = Datum(channels=1, height=8, width=8, data=bytes(64)).SerializeToString()
    lmdb.write(Path("db"), ((b"%04d" % number, datum) for number in range(120)))
    return _dataset("db", [Path("db", lmdb.DATA_FILE)], (in_bytes, _in_a_page))


def _in_a_page(data, random):
    start = random.randrange(0, len(data), 4096)
    page = in_bytes(data[start : start + 4096], random).ljust(4096)[:4096]
    return data[:start] + page + data[start + 4096 :]


def _datum():
    png = cv2.imencode(".png", stripes(1)[0][0, 0])[1].tobytes()
    kinds = {"data": bytes(4)}, {"float_data": [1] * 4}, {"data": png, "encoded": True}
    files = [Path(str(number)) for number in range(3)]
    for file, fields in zip(files, kinds, strict=True):
        file.write_bytes(Datum(channels=1, height=2, width=2, **fields).SerializeToString())

    def read():
        lmdb.write(Path("db"), ((file.name.encode(), file.read_bytes()) for file in files))
        _dataset("db").read()

    return Sample(files, read)


def _leveldb():
    folder = shutil.copytree(ROOT / "tests" / "data" / "leveldb", Path("db"))
    return _dataset("db", sorted(folder.iterdir()))


def _hdf5_data():
    values, labels = stripes(3)
    hdf5.append(Path("a.h5"), {"data": values, "label": labels}, anew=True)
    return _dataset("a.h5")


def _recordio():
    return _dataset(shutil.copy(CASES / "mxnet" / "recordio" / "jpeg_two_labels.rec", "a.rec"))


def _mean(name):
    path = Path(name)
    statistics.write_mean(path, noise(1, 2, 2))
    steps = Preprocess(mean=name, shape=(1, 2, 2))
    return Sample([path], lambda: statistics.read_statistic(steps, "mean"))


def _image(suffix):
    pixels = stripes(3)[0][:, 0].transpose(1, 2, 0)
    path = Path(f"a{suffix}")
    path.write_bytes(cv2.imencode(suffix, pixels)[1])
    steps = Preprocess(shape=(3, 64, 64), resize="fill", interpolation="corners")
    return Sample([path], lambda: resizing.as_sample(decoding.decode(path), steps))


_WEIGHTS = ".safetensors", ".params", ".ckpt", ".caffemodel", ".v1.caffemodel", ".weights", ".h5"
SAMPLES = {
    **{suffix[1:]: partial(_weights, suffix) for suffix in _WEIGHTS},
    "one-bit": _one_bit,
    "solverstate": partial(_solverstate, ""),
    "solverstate.h5": partial(_solverstate, ".h5"),
    "checkpoint": _checkpoint,
    "settings.json": _settings,
    "net.json": partial(_report, "net.json", damage=in_json),
    "jsonl": partial(_report, "metrics.jsonl", "monitor.jsonl", "findings.jsonl", damage=in_lines),
    "npy": _npy,
    "npz": partial(_numpy, np.savez, in_zip),
    "compressed-npz": partial(_numpy, np.savez_compressed),
    "idx": partial(_idx, bytes),
    "idx.gz": partial(_idx, gzip.compress, in_gzip),
    "kvfile": partial(_packed, "kvfile"),
    "recordio": partial(_packed, "recordio"),
    "jpeg-recordio": _recordio,
    "lmdb": _lmdb,
    "datum": _datum,
    "leveldb": _leveldb,
    "hdf5-data": _hdf5_data,
    **{name: partial(_mean, name) for name in ("mean.binaryproto", "mean.npy", "mean.bin")},
    **{s[1:]: partial(_image, s) for s in (".bmp", ".jpg", ".png", ".ppm", ".tif", ".webp")},
}
