"""Every text input gives the clean file's result, however it was saved."""

import re
import unicodedata
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import refused, save_image, write

from netwright.data.datasets.sources import open_dataset
from netwright.data.images.statistics import read_values
from netwright.formats.darknet import data_file
from netwright.formats.darknet.labels import read_boxes
from netwright.formats.proto import text_format
from netwright.io import files
from netwright.model.opening import open_job
from netwright.spec.data_source import DataSource

FOLDER = "données 2024/train/new"
FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined": lambda text: b"".join(x.encode("utf-8-sig") for x in text.splitlines(keepends=True)),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "tab-indented": lambda text: re.sub(
        r"(?m)^ +", lambda m: "\t" * (len(m[0]) // 2), text
    ).encode(),
    "tab-separated": lambda text: re.sub(r"(?<=[:=,g\d]) (?!2024)", "\t", text).encode(),
    "trailing": lambda text: text.replace("\n", " \t\n").encode(),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "\n\n\t\n")).encode(),
    "no-last-line-end": lambda text: text.rstrip().encode(),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "decomposed-paths": lambda text: text.replace(
        FOLDER, unicodedata.normalize("NFD", FOLDER)
    ).encode(),
}


def job(path):
    return open_job(path, None)


def records(path, **fields):
    opened = open_dataset(DataSource(source=str(path), **fields))
    return [part.tolist() for part in opened.read(np.arange(len(opened)))]


def data(path):
    read = data_file.read(path, {})
    return read.classes, read.train, read.names


NATIVE = f"""\
data:
  train:
    - source: {FOLDER}/list.txt
      batch: 2
  test: './{FOLDER}/list.txt'
layers:
  - conv:
      filters: 4 # a comment
  - dense: {{units: 2, bias: false}}
"""
CAFFE = f"""\
layer {{
  name: "data" type: "ImageData" top: "data" top: "label"
  image_data_param {{ source: "{FOLDER}/list.txt" root_folder: "" batch_size: 2 }}
}}
"""
SINGA = f"""\
train_steps: 1 train_one_batch {{ alg: kBP }}
updater {{ type: kSGD learning_rate {{ type: kFixed base_lr: 0.1 }} }}
neuralnet {{
  layer {{ name: "data" type: kCSVInput store_conf {{ path: "{FOLDER}/rows.csv" shape: 2 }} }}
}}
"""
MXNET = """\
{"nodes": [
  {"op": "null", "name": "data", "inputs": []},
  {"op": "Pooling", "name": "pool", "inputs": [[0, 0]], "attrs": {"kernel": "(2, 2)"}}
], "heads": [[1, 0]]}
"""
CFG = "[net]\nwidth = 8\nheight = 8\nchannels = 1\n[convolutional]\n  filters = 2\n"
INPUTS = {
    "native": (NATIVE, job),
    "caffe": (CAFFE, job),
    "solver": (f'net: "{FOLDER}/net.prototxt"\nbase_lr: 0.1\nlr_policy: "fixed"\n', job),
    "singa": (SINGA, job),
    "mxnet": (MXNET, job),
    "cfg": (CFG, job),
    "data": (f"classes = 2\ntrain = {FOLDER}/list.txt\nnames = {FOLDER}/names\n", data),
    "names": ("café\nice cream\n", lambda path: data(write("a.data", f"names={path}"))),
    "boxes": ("0 0.5 0.5 0.25 0.25\n1 .5 .5 1 1\n", lambda path: read_boxes(path).boxes.tolist()),
    "list": (f"{FOLDER}/a.png 1\n{FOLDER}/b.png 0\n", records),
    "bare-list": (f"{FOLDER}/b.png\n", lambda path: records(path, label_words=["z", "b"])),
    "hdf5-list": (f"{FOLDER}/rows.h5\n", records),
    "csv": ("label, größe, b\n1, 0.5, 2\n0, 3, 4\n", records),
    "mean": ("1.5, 2, 3\n", lambda path: read_values(path).tolist()),
}


@pytest.fixture
def named_files():
    for shade, name in enumerate("ab"):
        save_image(f"{FOLDER}/{name}.png", np.full((2, 2), shade))
    texts = {
        "list.txt": "a.png 0\n",
        "rows.csv": "1,2,3\n",
        "names": "a\nb\n",
        "net.prototxt": CAFFE,
    }
    for name, text in texts.items():
        write(f"{FOLDER}/{name}", text)
    with h5py.File(f"{FOLDER}/rows.h5", "w") as file:
        file.update(data=np.eye(2), label=np.arange(2))


@pytest.mark.parametrize("kind", INPUTS)
def test_each_form_gives_the_clean_result(kind, named_files, said):
    text, read = INPUTS[kind]
    clean = read(path := write("input", text))
    for form, saved in FORMS.items():
        path.write_bytes(saved(text))
        assert read(path) == clean, form


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gbk", "汽车 自行车 行人 交通灯"),
        ("big5", "汽車 腳踏車 行人 紅綠燈"),
        ("shift_jis", "自動車 自転車 歩行者 トラック バス"),
        ("euc_kr", "고양이 강아지 자동차"),
        ("cp1251", "кошка собака машина"),
    ],
)
def test_names_in_a_national_encoding(encoding, names):
    Path("names").write_bytes(names.replace(" ", "\r\n").encode(encoding))
    assert [name for _, name in files.read_lines(Path("names"))] == names.split()


def test_utf8_that_we_write_reads_back_the_same():
    random = np.random.default_rng(0)
    codes = [*range(0x20, 0x7F), *range(0xA0, 0x500), *range(0x4E00, 0x4F00), 0x2028, 0x1F408]
    texts = ["".join(map(chr, random.choice(codes, length))) for length in [1, 2, 3, 9, 80] * 40]
    for text in [*texts, "", "# coding: gbk\né", "a~{<:Ky~}+AGE-", "a.png 0\n" * 50_000 + "é"]:
        Path("text").write_bytes(text.encode())
        assert files.read_text(Path("text")) == text


@pytest.mark.parametrize("data", [bytes(range(256)), b"name\n" * 200 + b"\0"])
def test_binary_data_is_no_text(data):
    Path("text").write_bytes(data)
    assert refused(files.read_text, Path("text"))[0].code == "not-text"


@pytest.mark.parametrize(
    ("kind", "text"),
    [("caffe", CAFFE), ("native", 'data: {train: "données 2024/train/new/list.txt"}\nlayers: []')],
)
@pytest.mark.parametrize("slash", ["\\", "\\\\"])
def test_a_quoted_path_in_which_each_backslash_reads_as_an_escape(kind, text, slash, named_files):
    write(f"{FOLDER}/records.txt", "a.png 0\n")
    saved = text.replace("list.txt", "records.txt").replace("/", slash)
    assert job(write("input", saved)).data_sources("train")[0].source == str(
        Path(FOLDER, "records.txt").absolute()
    )


@pytest.mark.parametrize(
    ("written", "meant"),
    [(r"\t", "\t"), (r"caf\303\251", "café"), (r"\"a\\", '"a\\'), (r"d\2017\10", r"d\2017\10")],
)
def test_escapes_that_make_sense_are_resolved(written, meant):
    assert text_format.text_of(text_format.parse(f'a: "{written}"', Path("x"))[0]) == meant


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('layers: [relu]\nweights: "C:\\data\\w.ckpt"', "single quotes"),
        ('layer {\n root_folder: "C:\\data\\"\n}', "end a path with /"),
        ("layers:\n\t- relu\n  - relu", "both spaces and tabs"),
        ("name:\xa0a\nlayers: [relu]", "line 1 has a no-break space"),
    ],
)
def test_an_ambiguous_form_is_refused_with_its_cause(text, words):
    (found,) = refused(job, write("input", text))
    assert found.line == 2
    assert words in found.fix


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        ("Sizes; in cm\n\nlabel,a,b\n1,0.5,2\n0,3,4\n", ["title-skipped"]),
        ("Export;2024;;\nv1.2\nclass;a;b\n1;0,5;2,000\n0;3;4\n", ["title-skipped"]),
        ("sep=;\n1;0,5;2\n0;3;4\n", ["title-skipped"]),
        ("Sizes, 2024\n1 0.5 2\n0 3 4\n", ["title-skipped"]),
        (",a,b,label\n7,0.5,2,1\n3,3,4,0\n", ["index-skipped"]),
    ],
)
def test_a_table_from_a_spreadsheet(text, notes, said):
    assert records(write("a.csv", text)) == [[[0.5, 2], [3, 4]], [1, 0]]
    assert [found.code for found in said] == notes


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,label,b\n5,1,\n", "3 columns"),
        ("a.png,1,checked\n", "one label"),
        ("a.png 1 2", "one label"),
        ("a.png,cat,checked", "one label"),
        ('"a.png";"cat";"checked"', "one label"),
    ],
)
def test_a_column_too_many_is_named(text, words):
    (found,) = refused(records, write("a.csv", text))
    assert found.line == 1
    assert words in found.message


def test_a_header_of_numbers_is_not_taken_silently(said):
    assert records(write("a.csv", "y,0,1,2,3\n1,5,5,5,5\n"))[1] == [1]
    assert not said
    records(write("a.csv", "0,1,2,3\n1,5,5,5\n"))
    assert [(found.line, found.severity) for found in said] == [(1, "warning")]


@pytest.mark.parametrize(
    "text",
    [
        "image_id,class_name\na.png,1\nb.png,0\n",
        'Export 2024;\n"File name";"Label"\n"a.png";1,0\nb.png;0,0\n;\n',
        "My images\n\na.png\t1\nb.png\t0\n",
        "a.png 1.0E+00\nb.png 0.0E+00\n",
    ],
)
def test_a_list_from_a_spreadsheet(text, named_files, said):
    clean = records(write(f"{FOLDER}/clean.txt", "a.png 1\nb.png 0\n"))
    assert records(write(f"{FOLDER}/saved.csv", text)) == clean


@pytest.mark.parametrize(
    ("labels", "classes", "warnings"),
    [
        ([" tench, a fish", ',"tench, a fish"'], ("tench, a fish",), 0),
        ([" caf\xe9", " cafe\u0301"], ("caf\xe9",), 0),
        ([" a", " A"], ("A", "a"), 0),
        ([" cat", " Cat."], ("Cat.", "cat"), 1),
    ],
)
def test_the_spellings_of_a_class(labels, classes, warnings, said):
    save_image("a.png", np.zeros((2, 2)))
    Path("list.txt").write_bytes("".join(f"a.png{label}\n" for label in labels).encode())
    assert open_dataset(DataSource(source="list.txt")).classes == classes
    assert len(said) == warnings


def test_a_suffix_in_capitals():
    save_image("a.png", np.full((1, 1), 7))
    assert records(write("TRAIN.LST", "0\t2.0\ta.png\n")) == [[[[[7]]]], [2]]


def test_words_among_numeric_labels_get_a_warning(said):
    for name in "abc":
        save_image(f"{name}.png", np.zeros((2, 2)))
    path = write("list.txt", "a.png 0\nb.png n/a\nc.png 1\n")
    assert open_dataset(DataSource(source=str(path)), (), {}).classes == ("0", "1", "n/a")
    assert [(found.code, found.line) for found in said] == [("bad-label", 2)]
