"""A damaged binary file gives a result or a refusal: no other error, and no large allocation."""

import gzip
import io
import random
import struct
import tracemalloc
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from damage import SAMPLES, varint
from helpers import refused, small_job

import netwright
from netwright.data.datasets.sources import open_dataset
from netwright.data.images import decoding, resizing
from netwright.data.images.headers import Header
from netwright.formats.mxnet import params
from netwright.formats.native import tensors
from netwright.io import memory_limit
from netwright.spec.data_source import DataSource, Preprocess

_COSTLY = {"checkpoint", "settings.json", "net.json", "jsonl", "leveldb", "datum"}
_LITTLE = 10_000_000


@contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < _LITTLE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("cases", [20, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SAMPLES)
def test_damage_ends_in_a_result_or_a_refusal(name, cases, said):
    files, read, damages = SAMPLES[name]()
    read()
    for seed in range(cases // 5 if name in _COSTLY else cases):
        chance = random.Random(seed)
        sound = (file := chance.choice(files)).read_bytes()
        file.unlink()  # so that nothing which is still open or mapped changes
        file.write_bytes(chance.choice(damages)(sound, chance))
        with suppress(netwright.InputError):
            read()
        file.unlink()
        file.write_bytes(sound)


def dataset_refusal(source, **fields):
    with allocating_little():
        (found,) = refused(open_dataset, DataSource(source=source, labelled=False, **fields))
    assert found.file.startswith(source)
    return found


def weights_refusal(name):
    (found,) = refused(netwright.load, small_job(), name)
    assert Path(found.file).name == name
    return found


@pytest.mark.parametrize(("records", "code"), [(1, "damaged-file"), (2**20, "too-large")])
def test_a_gzip_bomb_is_not_unpacked(records, code):
    header = gzip.compress(struct.pack(">4I", 0x803, records, 32, 32))
    Path("a.gz").write_bytes(header + gzip.compress(bytes(2**20)) * 1024)
    assert dataset_refusal("a.gz").code == code


def npy_header(*shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def test_an_npz_may_not_claim_more_than_it_holds():
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("x.npy", npy_header(2**20, 2**12))
    assert "take 4,294,967,296 bytes, but it has 0" in dataset_refusal("a.npz").message


def test_an_npz_bomb_is_not_unpacked(monkeypatch):
    np.savez_compressed("a.npz", x=np.zeros((2, _LITTLE), np.uint8))
    monkeypatch.setattr(memory_limit, "ALWAYS_UNPACKED", 2**20)
    assert "more than 200 times" in dataset_refusal("a.npz").message


@pytest.mark.parametrize("chunks", [None, (1, 2**10)])
def test_hdf5_may_not_declare_what_it_does_not_dataset(chunks):
    with h5py.File("a.h5", "w") as data, h5py.File("w.h5", "w") as weights:
        data.create_dataset("data", (2, 2**30), "f4", chunks=chunks)
        weights.create_dataset("data/conv1/0", (2, 2**30), "f4", chunks=chunks)
    assert dataset_refusal("a.h5").code == weights_refusal("w.h5").code == "too-large"


def test_a_dataset_may_not_claim_countless_records():
    Path("a.npy").write_bytes(npy_header(2**40, 0))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", (2**40, 4), "f4", chunks=(1, 4))
    assert [dataset_refusal(name).code for name in ("a.npy", "a.h5")] == [
        "damaged-file",
        "too-large",
    ]


def test_hdf5_may_not_stand_for_another_file():
    with h5py.File("w.h5", "w") as file:
        file.create_dataset("data/conv1/0", (4, 9), "f4", external="train.npz")
    assert "raw file of its own" in weights_refusal("w.h5").message


def test_a_leveldb_block_may_not_claim_more_than_snappy_can_give():
    SAMPLES["leveldb"]()
    table = min(Path("db").glob("*.ldb"))
    table.write_bytes(varint(2**32 - 1) + table.read_bytes()[5:])
    assert dataset_refusal("db").file == str(table)


@pytest.mark.parametrize(
    ("start", "size", "cause"),
    [
        (b"\x0a", 2**31, "a protocol buffer at most"),
        (b"\x0a", 2**24, "damaged, or of another format"),
        (params.MAGIC + struct.pack("<Q", 2**60), 2**24, "claims 1,152,921,504,606,846,976 arrays"),
    ],
    ids=["oversize", "zeros", "countless"],
)
def test_weights_that_go_on_in_zeros(start, size, cause):
    with Path("w").open("wb") as file:
        file.write(start)
        file.truncate(size)
    assert cause in weights_refusal("w").message


def test_a_kvfile_that_ends_in_zeros():
    SAMPLES["kvfile"]()
    with Path("store").open("ab") as file:
        file.truncate(2**30)
    assert "record 3" in dataset_refusal("store").message


def test_weights_larger_than_memory_are_not_read(monkeypatch):
    monkeypatch.setattr(memory_limit, "_shared_memory", lambda: 1e9)
    with Path("a.weights").open("wb") as file:
        file.truncate(2 * 10**9)
    assert "takes 2 GB, and this machine has 1 GB" in weights_refusal("a.weights").message


@pytest.mark.parametrize(
    "facts", [{"step": -1}, {"step": 1e999}, {"position": 2**64}, {"rate_factor": -1}]
)
def test_a_checkpoints_counters_are_checked(facts, said):
    weights = netwright.load(job := small_job()).weights()
    tensors.write(Path("a"), weights, {"step": 1} | facts)
    (found,) = refused(netwright.Trainer, job, resume="a")
    assert (found.code, f"'{next(iter(facts))}'" in found.message) == ("damaged-file", True)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        *((suffix, []) for suffix in sorted(decoding.SUFFIXES - {".pgm"})),
        (".jpg", [cv2.IMWRITE_JPEG_PROGRESSIVE, 1]),
        (".webp", [cv2.IMWRITE_WEBP_QUALITY, 80]),
    ],
)
def test_an_images_size_is_read_from_its_header(suffix, options):
    data = cv2.imencode(suffix, np.zeros((259, 300, 3), np.uint8), options)[1].tobytes()
    assert Header(data).size == (300, 259)


def test_a_small_file_may_not_claim_a_vast_image():
    data = cv2.imencode(".jpg", np.zeros((259, 300), np.uint8))[1].tobytes()
    Path("a.jpg").write_bytes(
        data.replace(*(struct.pack(">HH", *s) for s in [(259, 300), [30000] * 2]))
    )
    assert "claims 30000x30000 pixels" in refused(decoding.decode, Path("a.jpg"))[0].message


def test_a_png_chunk_may_not_claim_more_than_the_file_has():
    data = cv2.imencode(".png", np.zeros((8, 8), np.uint8))[1].tobytes()
    at = data.index(b"IDAT") - 4
    assert Header(data[:at] + b"\x7f" + data[at + 1 :]).is_unfinished
    assert not Header(data + b"what a camera appends").is_unfinished


def test_a_thin_image_is_not_enlarged_as_a_whole():
    steps = Preprocess(shape=(1, 64, 64), resize="fill", interpolation="corners")
    with allocating_little():
        record = resizing.as_sample(np.full((1, 60_000), 7, np.uint8), steps)
    assert np.array_equal(record, np.full((1, 64, 64), 7))
