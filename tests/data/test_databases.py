"""Caffe's stores."""

import shutil
from pathlib import Path

import lmdb as library
import numpy as np
import pytest
from helpers import CASES, refused, save_image, write

import netwright
from netwright.data.containers import leveldb, lmdb
from netwright.data.datasets.sources import open_dataset
from netwright.spec.data_source import DataSource

LEVELDB = Path(__file__).with_name("leveldb")
"""Written by LevelDB 1.22 through plyvel, in three rounds of Datums that `pixels` describes.

Records 0 to 199 were compacted into a table. Then 100 to 299 were rewritten and 10 to 19 deleted,
in a second table. Then 250 to 699 were written as one batch, which crosses a block of the log, and
150 was deleted.
"""


def pixels(number):
    version = 0 if number < 100 else 1 if number < 250 else 2
    return (number * 7 + version * 50 + np.arange(72) // 4 * (1 + number % 5)) % 256


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_a_leveldb_is_read_whole_and_left_as_it_is():
    shutil.copytree(LEVELDB, "db")
    dataset = open_dataset(DataSource(source="db"))
    values, labels = dataset.read(np.arange(len(dataset)))
    numbers = [number for number in range(700) if not 10 <= number < 20 and number != 150]
    assert np.array_equal(values, np.reshape(list(map(pixels, numbers)), (-1, 2, 6, 6)))
    assert labels.tolist() == [number % 10 for number in numbers]
    assert contents("db") == contents(LEVELDB)


@pytest.mark.parametrize("pattern", ["*.ldb", "*.log", "MANIFEST-*"])
def test_a_cut_leveldb_names_the_file(pattern):
    file = min(shutil.copytree(LEVELDB, Path("db")).glob(pattern))
    file.write_bytes(file.read_bytes()[:-3])
    assert refused(open_dataset, DataSource(source="db"))[0].file == str(file)


@pytest.mark.parametrize("pattern", ["*.ldb", "*.log", "MANIFEST-*"])
def test_one_changed_bit_in_a_leveldb_is_found(pattern):
    file = min(shutil.copytree(LEVELDB, Path("db")).glob(pattern))
    sound = file.read_bytes()
    messages = []
    for at in np.linspace(0, 0.9 * len(sound), 12).astype(int):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        (found,) = refused(leveldb.Database, Path("db"))
        assert (found.code, found.file) == ("damaged-file", str(file))
        messages.append(found.message)
    assert messages[0].endswith("the data at byte 0 does not match its checksum")


def test_zeros_may_end_a_leveldb_log_but_not_replace_part_of_it():
    (file,) = shutil.copytree(LEVELDB, Path("db")).glob("*.log")
    sound = file.read_bytes()
    file.write_bytes(sound + bytes(70_000))
    assert len(leveldb.Database(Path("db"))) == 689
    for damaged in (bytes(32768) + sound[32768:], sound[32768:], sound[:32768]):
        file.write_bytes(damaged)
        assert refused(leveldb.Database, Path("db"))[0].file == str(file)


def test_an_lmdb_may_end_before_its_free_pages():
    with library.open("db", map_size=2**26, sync=False) as environment:
        for turn, size in enumerate([5000, 500, 5000]):
            with environment.begin(write=True) as transaction:
                transaction.put(bytes([turn]), bytes([turn]) * 3000)
                keys = [b"passing %d" % number for number in range(200)]
                for key in keys:
                    transaction.put(key, bytes(size))
                for key in keys:
                    transaction.delete(key)
        full = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if Path("db/data.mdb").stat().st_size >= full:
        pytest.skip("this system's LMDB writes its free pages")
    ours = lmdb.Database(Path("db"))
    assert list(map(ours.value, range(len(ours)))) == [bytes([turn]) * 3000 for turn in range(3)]


def test_an_lmdb_that_is_cut_within_a_long_value_is_refused_on_opening():
    lmdb.write(Path("db"), [(b"key", bytes(100_000))])
    file = Path("db/data.mdb")
    file.write_bytes(file.read_bytes()[:80_000])
    assert "80,000 of its" in refused(lmdb.Database, Path("db"))[0].message


def test_an_lmdb_can_be_open_twice_and_gets_no_lock_file():
    before = contents(shutil.copytree(CASES / "caffe/sgd_step_lenet/train_lmdb", "db"))
    first, second = (open_dataset(DataSource(source=name)) for name in ("db", "./db/../db"))
    assert np.array_equal(first.sample(3)[0], second.sample(3)[0])
    assert contents("db") == before


def test_a_cut_lmdb_is_refused_before_it_is_read():
    file = shutil.copytree(CASES / "caffe/sgd_step_lenet/train_lmdb", Path("db")) / "data.mdb"
    file.write_bytes(file.read_bytes()[:9000])
    assert "9,000 of its" in refused(open_dataset, DataSource(source="db"))[0].message


@pytest.mark.parametrize("major", [0, 1])
def test_an_lmdb_reads_as_the_library_reads_it(major):
    """With values that have pages of their own, three levels, and pages that were freed."""
    if major and int(library.__version__.partition(".")[0]) < 3:
        pytest.skip("this build has no LMDB 1.0")
    random, form = np.random.default_rng(0), {"lib_version": major} if major else {}
    with library.open("db", map_size=2**26, sync=False, **form) as environment:
        for _ in range(3):
            with environment.begin(write=True) as transaction:
                for size in random.choice([0, 1, 90, 2000, 2100, 9000], 300):
                    transaction.put(random.bytes(random.integers(1, 300)), random.bytes(size))
                for key in list(transaction.cursor().iternext(values=False))[::7]:
                    transaction.delete(key)
            with environment.begin() as transaction:
                ours = lmdb.Database(Path("db"))
                got = [(ours.key(index), ours.value(index)) for index in range(len(ours))]
                assert got == list(transaction.cursor())
        assert environment.stat()["depth"] >= 3


def test_a_damaged_datum_is_named():
    lmdb.write(
        Path("db"), [(b"first", b"\x08\x01\x10\x01\x18\x01\x22\x01\x07"), (b"next", b"\x22\x09")]
    )
    dataset = open_dataset(DataSource(source="db"))
    assert "record 1 (key next)" in refused(dataset.sample, 1)[0].message


@pytest.mark.parametrize(("crop", "is_refused"), [(4, False), (6, True), (0, True)])
def test_images_of_several_sizes_need_a_crop_that_fits(crop, is_refused):
    for name, size in (("a", (8, 8)), ("b", (5, 9))):
        save_image(f"{name}.png", np.full((*size, 3), (1, 2, 3)))
    write("list.txt", "a.png 0\nb.png 1\n")
    text = f"""layer {{ type: "ImageData" top: "data" transform_param {{ crop_size: {crop} }}
                        image_data_param {{ source: "list.txt" batch_size: 2 }} }}"""
    net = netwright.load(write("net.prototxt", text))
    if is_refused:
        assert refused(net.predict, {}, ["data"])[0].line == 2
    else:
        assert net.predict({}, ["data"])["data"][1, :, 3, 3].tolist() == [3, 2, 1]
