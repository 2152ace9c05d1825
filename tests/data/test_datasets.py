import dataclasses
import gzip
import hashlib
from pathlib import Path

import numpy as np
import pytest
from helpers import image_folder, refused, save_image, stripes, write

from netwright.data.datasets import named, writers
from netwright.data.datasets.sources import open_dataset
from netwright.data.images.decoding import decode
from netwright.io import hdf5
from netwright.spec.data_source import DataSource

IMAGES, LABELS = stripes(6)


def dataset(source, **fields):
    return open_dataset(DataSource(source=str(source), **fields))


def everything(source, **fields):
    opened = dataset(source, **fields)
    return opened.read(np.arange(len(opened)))


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + np.array(array.shape, ">u4").tobytes()
        + array.astype("u1").tobytes()
    )


def as_idx():
    Path("x.gz").write_bytes(gzip.compress(idx(IMAGES[:, 0])))
    Path("y").write_bytes(idx(LABELS))
    return {"source": "x.gz", "labels": "y"}


def as_npy():
    np.save("x.npy", IMAGES.transpose(0, 2, 3, 1))
    np.save("y.npy", LABELS)
    return {"source": "x.npy", "labels": "y.npy"}


def as_npz():
    np.savez("x.npz", x=IMAGES, y=LABELS)
    return {"source": "x.npz"}


def as_csv():
    np.savetxt("x.csv", np.column_stack([LABELS, IMAGES.reshape(6, -1)]), "%d", ",")
    return {"source": "x.csv", "shape": (1, 8, 8)}


def as_list():
    for index, image in enumerate(IMAGES):
        save_image(f"set/my images/{index}.png", image[0])
    write("set/list.txt", "".join(f"my images/{i}.png {n}\n" for i, n in enumerate(LABELS)))
    return {"source": "set/list.txt"}


def as_kvfile():
    writers.pack_kvfile(dataset(**as_npz()), range(6), Path("x.bin"))
    return {"source": "x.bin"}


def as_lmdb():
    writers.pack_lmdb(dataset(**as_npz()), range(6), Path("db"))
    return {"source": "db"}


def as_hdf5():
    for name, rows in (("a.h5", slice(4)), ("b.h5", slice(4, 6))):
        hdf5.write(Path("set", name), {"data": IMAGES[rows], "label": LABELS[rows, None]})
    return {"source": write("set/files.txt", "a.h5\nb.h5\n")}


def as_recordio():
    writers.pack_recordio(dataset(**as_npz()), range(6), Path("x.rec"))
    return {"source": "x.rec"}


@pytest.mark.parametrize(
    "stored", [as_recordio, as_lmdb, as_hdf5, as_idx, as_npy, as_npz, as_csv, as_list, as_kvfile]
)
def test_each_dataset_is_recognised_and_gives_the_same_records(stored):
    values, labels = everything(**stored())
    assert np.array_equal(values, IMAGES)
    assert np.array_equal(labels, LABELS)


def test_a_folder_per_class(said):
    folder = image_folder(count=6, classes=("c10", "c2", "c1"))
    write(folder / "c1" / "notes.txt", "")
    write(folder / "c1" / ".DS_Store", "")
    opened = dataset(folder)
    assert (opened.classes, len(opened), opened.shape) == (("c1", "c2", "c10"), 6, (1, 8, 8))
    assert "1 file(s)" in said[0].message


@pytest.mark.parametrize(
    "text",
    [
        "1,0.5,2\n0,3,4\n",
        "\ufefflabel;a;b\r\n1;0,5;2\r\n;;\r\n0;3;4\r\n",
        'a,b,Label\n"0.5", 2, 1\n3,4,0,\n',
        "1\t5e-1\t2\n\n0\t3\t4",
        "1  0.5 2\n0 3   4\n",
    ],
)
def test_csv_as_people_save_it(text):
    Path("x.csv").write_bytes(text.encode())
    values, labels = everything("x.csv")
    assert (values.tolist(), labels.tolist()) == ([[0.5, 2], [3, 4]], [1, 0])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("x.csv", "1,2,3\n1,2\n1,2,3\n", "2 values"),
        ("x.csv", "1,2,3\n1,x,3\n1,2,3\n", "column 2"),
        ("x.csv", "1,2,3\n1,x,3\n", "column 2"),
        ("x.csv", '1,2.5,3\n1,"1,200",3\n', "thousands"),
        ("x.csv", "1;2,5;3\n1;1.200;3\n", "thousands"),
        ("x.txt", "a.png 0\ngone.png 1\n", "gone.png"),
        ("x.txt", "a.png 0\na.png\n", "label"),
    ],
)
def test_a_bad_line_is_named(name, text, words):
    save_image("a.png", IMAGES[0, 0])
    (fault,) = refused(everything, write(name, text))
    assert (fault.file, fault.line) == (name, 2)
    assert words in fault.message


def test_a_cut_kvfile_names_record_and_offset():
    as_kvfile()
    data = Path("x.bin").read_bytes()
    Path("x.bin").write_bytes(data[:-5])
    assert f"record 5 (at byte {len(data) // 6 * 5})" in refused(dataset, "x.bin")[0].message


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_cut_image_is_refused(suffix):
    path = save_image(f"a{suffix}", np.random.default_rng(0).integers(256, size=(64, 64, 3)))
    path.write_bytes(path.read_bytes()[:2000])
    assert refused(decode, path)[0].code == "damaged-file"


def test_pickles_are_not_loaded():
    np.savez("x.npz", x=np.array([{}, {}]), y=[0, 1])
    assert "pickled" in refused(dataset, "x.npz")[0].message


def test_channel_order_and_fill():
    pixels = np.zeros((4, 12, 3))
    pixels[:, 4:8] = 10, 20, 30
    save_image("p/a/0.png", pixels)
    values, _ = everything("p", shape=(3, 2, 2), resize="fill", channel_order="bgr")
    assert values[0].reshape(3, 4).tolist() == [[30] * 4, [20] * 4, [10] * 4]


def test_the_packaged_sample():
    sizes = [len(dataset(f"dataset:fashion-sample/{part}")) for part in ("train", "test")]
    assert sizes == [5000, 1000]


@pytest.mark.parametrize("is_intact", [True, False])
def test_get_downloads_and_checks(is_intact, monkeypatch, tmp_path):
    as_idx()
    sums = [
        hashlib.sha256(idx(array)).hexdigest() for array in (IMAGES[:, 0], LABELS + (not is_intact))
    ]
    mock = dataclasses.replace(
        named.DATASETS["fashion-mnist"],
        parts={"train": ("x.gz", "y")},
        installed=Path("nowhere"),
        url=f"{tmp_path.as_uri()}/",
        checksums=tuple(sums),
    )
    monkeypatch.setitem(named.DATASETS, "mock", mock)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert "data get mock" in refused(dataset, "dataset:mock/train")[0].fix
    if is_intact:
        named.get("mock", print)
        assert np.array_equal(everything("dataset:mock/train")[0], IMAGES)
    else:
        assert "checksum" in refused(named.get, "mock", print)[0].message
        assert not Path("cache/netwright/mock/y").exists()
