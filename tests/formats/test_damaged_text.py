"""Damaged and oversize text ends in a result or an InputError, and in nothing else."""

import os
import random
import re
from pathlib import Path

import pytest
from helpers import CASES, refused, write
from small_nets import TWINS

import netwright
from netwright.data.datasets.sources import open_dataset
from netwright.formats.darknet import data_file
from netwright.formats.darknet.labels import read_boxes
from netwright.formats.dialects import read_job
from netwright.io import files
from netwright.model.opening import open_model
from netwright.spec.data_source import DataSource

PIECE = re.compile(r"[-+]?[\d.]+|\w+|\s+|.", re.DOTALL)
NUMBERS = [
    *("0", "-1", "1", "2", "7", "0.5", "-0.0", "65536", "2147483647", "-2147483649", "nan", "inf"),
    *("1e308", "1e999", "1e-999", str(2**63 - 1), str(2**64), "9" * 400, "9" * 5000),
    *("0x" + "f" * 5000, "\u0663", "\u00b2", "null", "true", "None", "()", "[]", "{}", "[[]]"),
]
MARKS = [
    *"{}[]<>()\"':;,=#&*!|%$@~?-./\\\t\n\r \0\x1a\x85\u2028\ufeff\U0001f600",
    *('""', "<<:", "*a", "&a", "!!binary", "!!set", "---", "$input", "~nobody/x", "Infinity"),
    *(r'"\ud800"', r'"\U99999999"', r'"\0"', r'"\777"', "repeat:", "from:", "name:", "type:"),
    *("[net]", ".png"),
]


def damage(text, draw):
    """With a few of the slips of typing, pasting and copying."""
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        pieces = draw.choice([PIECE.findall(text), text.splitlines(keepends=True)]) or [""]
        at = draw.randrange(len(pieces))
        match draw.randrange(10):
            case 0:
                del pieces[at]
            case 1:
                pieces.insert(at, draw.choice(pieces))
            case 2:
                pieces[at] = draw.choice(pieces)
            case 3:
                pieces.insert(at, draw.choice(MARKS))
            case 4:
                pieces[at] = draw.choice(NUMBERS + MARKS)
            case 5:
                pieces[at] *= 1 + draw.choice([10, 3000]) // len(pieces[at] or " ")
            case 6:
                del pieces[at:]
            case _:
                pieces = PIECE.findall(text) or [""]
                numbers = [n for n, piece in enumerate(pieces) if piece[-1:].isdigit()] or [0]
                pieces[draw.choice(numbers)] = draw.choice(NUMBERS)
        text = "".join(pieces)
    data = text.encode(draw.choice(["utf-8"] * 19 + ["utf-16"]))
    if draw.random() < 0.03:
        at = draw.randrange(len(data) + 1)
        data = data[:at] + draw.randbytes(1) + data[at:]
    return data


def as_net(path):
    return open_model(path, None, shapes={"data": (2, 1, 8, 8)} if path.suffix == ".json" else {})


def as_dataset(path, **fields):
    return open_dataset(DataSource(source=str(path), **fields)).sample(0)


def as_boxes(path):
    return [bad.corrected((8, 8)) for bad in read_boxes(path).bad]


def as_names(path):
    return data_file.read(write("names.data", f"names={path}"), {})


BLOCKS = """\
inputs: {data: [2, 3, 8, 8]}
blocks:
  unit:
    defaults: &plain {stride: 1}
    layers: [{conv: {<<: *plain, filters: $filters, stride: $stride}}, relu]
layers:
  - unit: {filters: 3, repeat: 2, name: stem}
  - residual: {repeat: 2, layers: [{unit: {filters: 3}}], shortcut: [{add: $input}]}
  - concat: stem
solver: {lr: 1e-3, epochs: 3, warmup: 1 epoch, schedule: {type: step, every: 2}}
"""
CFG = """\
[net]
batch=4
subdivisions=2
width=8
height=8
channels=1
policy=steps
steps=4,6
scales=.1,.1
[convolutional]
filters=12
size=3
pad=1
activation=leaky
[maxpool]
size=2
stride=2
[route]
layers=-1
[yolo]
mask=0,1
anchors=2,3, 4,5
classes=1
num=2
"""
SOLVER = (
    'net: "net.prototxt"\nbase_lr: 0.1\nlr_policy: "step"\nstepsize: 5\ngamma: .5\nmax_iter: 9\n'
)
DATA = "classes = 2\ntrain = list.txt\nnames = list.txt\ntop=2\nbackup = out/\n"
SUBJECTS = {
    **{name: (f"bad-{twin.file}", twin.text, as_net) for name, twin in TWINS.items()},
    "blocks": ("bad.yaml", BLOCKS, as_net),
    "solver": ("bad.prototxt", SOLVER, as_net),
    "cfg": ("bad.cfg", CFG, as_net),
    "data": ("bad.data", DATA, lambda path: data_file.read(path, {})),
    "names": ("bad.names", "cat\nhot dog\n", as_names),
    "boxes": ("bad.txt", "0 0.5 0.5 0.2 0.2\n1 4 4 2 2\n1 0,5 0,5 0,1 0,1\n", as_boxes),
    "list": ("bad.txt", 'path,label\n0.png 0\n"1.png", 1\n# 2.png 2\n', as_dataset),
    "lst": ("bad.lst", "0\t1.000000\t0.png\n1\t0.000000\t1.png\n", as_dataset),
    "words": ("bad.txt", "0.png\n1.png\n", lambda path: as_dataset(path, label_words=["0", "1"])),
    "csv": ("bad.csv", 'Title\nlabel,a,b\n1,0.5,2\n0,"3",4\n', as_dataset),
    "semicolons": ("bad.csv", "a;b;label\n0,5;2;1\n3;4e1;0\n", as_dataset),
}


def refusals(file, text, read, seeds):
    """How many damaged copies are refused. The one that raises anything else is left in `file`."""
    count = 0
    for seed in seeds:
        Path(file).write_bytes(damage(text, random.Random(seed)))
        try:
            read(Path(file))
        except netwright.InputError as error:
            assert error.findings and all(found.message for found in error.findings)
            count += 1
    return count


@pytest.mark.parametrize("cases", [30, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_damaged_file_is_read_or_refused(subject, cases, said):
    TWINS["caffe"].written()
    file, text, read = SUBJECTS[subject]
    read(write(file, text))
    assert refusals(file, text, read, range(cases)) < cases


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted(CASES.glob("*/*/")), ids=lambda case: case.name)
def test_a_damaged_reference_case_is_read_or_refused(case, said):
    for file in case.iterdir():
        Path(file.name).symlink_to(file)
    texts = [f for f in case.iterdir() if re.search(r"(prototxt|conf|cfg|symbol.json)$", f.name)]
    for file in texts:
        assert refusals(f"bad-{file.name}", file.read_text(), as_net, range(100))


def laughs(levels):
    return "a0: &a0 [x, x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels)
    )


def doubling(levels, argument):
    blocks = (f"  b{n}: [{{b{n + 1}: {{x: {argument}}}}}]\n" for n in range(levels))
    return f"layers: [{{b0: {{x: 1}}}}]\nblocks:\n{''.join(blocks)}  b{levels}: [{{dense: $x}}]"


OVERSIZE = {
    "aliases": laughs(40),
    "alias in itself": "layers: &a [*a]",
    "brackets after a comment": "# " + "]" * 9000 + "\nlayers: " + "[" * 9000,
    "indentation": "layers:\n" + "- " * 9000,
    "repeats of repeats": "blocks: {a: [relu: {repeat: 60000}]}\nlayers: [a: {repeat: 50000}]",
    "branching block": "blocks: {a: [a, a]}\nlayers: [a]",
    "aliased text": f"a: &a {'x' * 9000}\nb: &b [{'*a,' * 70}]\nname: [{'*b,' * 70}]",
    "doubling arguments": doubling(30, "[$x, $x]"),
    "nested arguments": doubling(30, "[[[$x]]]"),
    "long name": f"layers: [{{relu: {{name: {'a' * 2000}}}}}]",
    "long number": f"layers: [{{dense: 0x{'f' * 5000}}}]",
    "long number in JSON": '{"nodes": [' + "9" * 5000 + "]}",
}


@pytest.mark.parametrize("text", OVERSIZE.values(), ids=OVERSIZE)
def test_what_is_past_a_limit_is_refused(text):
    (found,) = refused(read_job, write("a.yaml", text))
    assert (found.code, found.file) == ("too-large", "a.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "inputs: {data: [1, 1, 8, 8]}\nlayers: [upsample: {repeat: 200, factor: 1000}, dense: 3]",
        f"inputs: {{data: {[10**18] * 300}}}\nlayers: [flatten, conv: 3]",
    ],
    ids=["values", "axes"],
)
def test_a_shape_that_no_tensor_can_have_is_refused(text):
    assert [found.code for found in refused(as_net, write("a.yaml", text))] == ["too-large"]


def test_a_pass_ends_at_a_hundred_faults(said):
    layers = [{"relu": {"from": f"value{number}"}} for number in range(150)]
    assert len(refused(netwright.load, {"inputs": {"x": [1]}, "layers": layers})) == 100
    assert "there may be more" in said[0].message


def test_a_large_file_is_refused_before_it_is_read():
    os.truncate(write("a.yaml", "#" * 100_000), files.MAX_JOB_BYTES + 1)
    assert refused(read_job, Path("a.yaml"))[0].code == "too-large"
    assert "weights=" in refused(read_job, Path("a.yaml"))[0].fix
    os.truncate(write("weights", ""), files.MAX_TEXT_BYTES + 1)
    assert refused(files.read_text, Path("weights"))[0].code == "too-large"


def test_a_dict_that_holds_itself_is_refused():
    (job := {"layers": []})["layers"].append(job)
    assert refused(netwright.load, job)[0].code == "too-large"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.prototxt", "layer" + " " * 10**6),
        ("a.txt", "a" + " " * 10**6 + "b"),
        ("a.txt", "a.png 1" + " " * 10**6 + "x\n" + "b.png " + "1" * 10**6 + "x"),
    ],
    ids=["prototxt", "path", "label"],
)
def test_no_pattern_backtracks_on_a_long_line(name, text):
    """Each would take hours."""
    assert refused(as_net if name == "a.prototxt" else as_dataset, write(name, text))


@pytest.mark.parametrize(
    ("dialect", "changes"),
    [
        ("native", ("kernel: 3", "kernel: 9", "units", "zzz: 1, units")),
        (
            "caffe",
            ("kernel_size: 3", "kernel_size: 9", "num_output: 3", "zzz { a: 1 } num_output: 3"),
        ),
        ("singa", ("kernel: 3", "kernel: 9", "num_output", "zzz: 1 num_output")),
        ("mxnet", ("(3, 3)", "(9, 9)", '"num_hidden"', '"zzz": "1", "num_hidden"')),
    ],
)
def test_an_unknown_field_hides_no_fault_of_the_net(dialect, changes):
    found = refused(as_net, TWINS[dialect].written(*changes))
    assert [(each.layer, each.code) for each in found] == [
        ("conv1", "shape-mismatch"),
        ("fc1", "unknown-field"),
    ]


@pytest.mark.parametrize(
    ("slip", "words"),
    [({"conv": {"filtres": 4}}, "'filters'"), ("rleu", "'relu'"), ({"relu": {"zzz": 1}}, "zzz")],
)
def test_a_typo_in_a_dict_hides_no_fault_of_the_net(slip, words):
    layers = [slip, {"conv": {"name": "wide", "filters": 2, "kernel": 9, "pad": 0}}]
    typo, misfit = refused(netwright.load, {"inputs": {"x": [1, 1, 8, 8]}, "layers": layers})
    assert words in str(typo)
    assert (misfit.layer, misfit.code) == ("wide", "shape-mismatch")
