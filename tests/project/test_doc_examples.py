"""The commands and the Python blocks of the docs.

Every page's are parsed. Those of the pages in STAND_INS are also run, in order, for two steps.
"""

import ast
import re
import shlex
import textwrap
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import stand_ins as tiny
import torch
import typer
from helpers import ROOT, noise, small_job

import netwright
from netwright.cli.app import app
from netwright.data.datasets.named import DATASETS

PAGES = sorted(
    file.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "examples/**/*.md")
    for file in ROOT.glob(pattern)
)
STAND_INS = {
    "README.md": [tiny.photos, tiny.caffe, tiny.darknet, tiny.singa],
    "docs/binary.md": [partial(tiny.trained, "fashion-binary", {"binary_conv": 4})],
    "docs/caffe.md": [tiny.photos, tiny.caffe],
    "docs/check.md": [],
    "docs/darknet.md": [tiny.darknet],
    "docs/data.md": [tiny.photos, tiny.job],
    "docs/detectors.md": [
        tiny.boxed_photos,
        partial(tiny.boxed_photos, "scenes"),
        tiny.darknet,
        tiny.bccd,
    ],
    "docs/guard.md": [tiny.stopped_run],
    "docs/mxnet.md": [tiny.photos, tiny.mxnet],
    "docs/onnx.md": [tiny.photos, tiny.caffe, partial(tiny.trained, "photos")],
    "docs/precision.md": [tiny.job],
    "docs/python.md": [tiny.photos, tiny.singa],
    "docs/report.md": [tiny.job, partial(tiny.trained, "fashion")],
    "docs/runs.md": [tiny.job, partial(tiny.trained, "photos"), partial(tiny.trained, "old")],
    "docs/singa.md": [tiny.photos, tiny.singa],
}
ONLY_PARSED = re.compile(
    r"""
      \s[A-Z]+\b | \s\[ | \$(?!HOME)      # a synopsis, or a value left to the reader
    | \sdata\sget\s                       # the network
    | cuda | \s--?gpus?\b                 # a GPU
    | torchrun | --workers | cluster\.    # more processes
    """,
    re.VERBOSE,
)
GRAMMAR = typer.main.get_command(app)


@dataclass(frozen=True)
class Line:
    text: str
    arguments: str
    shown: str
    """What a transcript has it print."""

    def words(self):
        return shlex.split(self.arguments.replace("$HOME", str(Path.cwd())))

    def parsed(self):
        """The command. It raises where `netwright` would refuse the options."""
        filled = re.sub(r"(?<!\S)(N|\"?\$\w+\"?)(?!\S)", "1", self.arguments)
        words = shlex.split(re.sub(r"\[(-[^]]*)\]", lambda m: m[1].replace(" | ", " "), filled))
        command = GRAMMAR
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        if not {"--help", "--version"}.intersection(words):
            assert not hasattr(command, "commands"), f"no such command: {self.text}"
            command.make_context(self.text, words)
        return command


def examples(page):
    """A `Line` for each command, and the syntax tree of each Python block."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for language, block in re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
        block = textwrap.dedent(block).replace("\\\n", " ")
        if language == "python":
            yield ast.parse(block, page)
        elif language in ("sh", "bash", "shell"):
            for line in block.splitlines():
                yield from commands_in(line)
        else:
            for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
                yield from commands_in(line, shown)


def commands_in(line, shown=""):
    for text in re.sub(r"(^|\s)#.*", "", line).split("&&"):
        start = r"(?:^\s*(?:\w+=\S+\s+)*|\s(?:-m|--no-python)\s+)(?:\S*/)?netwright\s"
        if found := re.search(rf"{start}(.*?)(\s(\| (?!-)|\d?>|<|&).*)?$", text):
            yield Line(text.strip(), found[1], shown)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_parse(page):
    for example in examples(page):
        if isinstance(example, Line):
            example.parsed()
        else:
            names = re.findall(r"\bnetwright\.(\w+)", ast.unparse(example))
            assert set(names) <= set(netwright.__all__)


@pytest.mark.parametrize(
    "line",
    [
        "netwright fly job.yaml",
        "netwright data packs a b",
        "netwright train",
        "netwright train job.yaml --precision fp8  # a comment",
        "netwright caffe test --model M [--iteration 50]",
        "cd here && torchrun --nnodes 2 -m netwright train job.yaml --worker N",
    ],
)
def test_a_wrong_command_would_be_seen(line):
    (command,) = commands_in(line)
    with pytest.raises((AssertionError, typer.TyperException)):
        command.parsed()


@pytest.fixture
def small_sample(monkeypatch):
    """The demo's data set, cut down to one batch."""
    whole = DATASETS["fashion-sample"]
    for file in whole.files:
        with np.load(whole.installed / file) as arrays:
            np.savez(file, **{name: array[:64] for name, array in arrays.items()})
    monkeypatch.setitem(DATASETS, "fashion-sample", replace(whole, installed=Path.cwd()))


@pytest.mark.parametrize("page", STAND_INS)
@pytest.mark.usefixtures("small_sample")
def test_a_pages_examples_run(page, cli, capsys):
    for make in (tiny.examples, tiny.loose_images, *STAND_INS[page]):
        make()
    capsys.readouterr()
    scope = {"netwright": netwright, "numpy": np, "torch": torch}
    scope |= {"job": small_job(), "batch": noise(2, 3, 8, 8)}
    passed_over = []
    for example in examples(page):
        if not isinstance(example, Line):
            passed_over += [] if run_block(example, scope) else [ast.unparse(example)]
        elif not ONLY_PARSED.search(example.text):
            passed_over += [] if run_line(example, cli) else [example.text]
    if passed_over:
        pytest.skip(f"the others ran, but these name files that have no stand-in: {passed_over}")


def run_line(line, cli):
    """False if it names a file that has no stand-in."""
    words, takes = line.words(), {name for p in line.parsed().params for name in p.opts}
    steps = ["--steps", "2"] * ("--steps" in takes)
    ran = cli("", *words, *steps, *["--json"] * ("--json" in takes), status=None)
    if ran.status == 2 and "missing-file" in ran.codes:
        return False
    errors = re.findall(r"^\S+:\d+: error: layer \w+", line.shown, re.MULTILINE)
    assert ran.status == ("error:" in line.shown), f"{line.text}\n{ran.err}"
    assert [start for start in errors if start not in ran.err] == []
    return True


def run_block(tree, scope):
    try:
        exec(compile(tree, "the page's block", "exec"), scope)
    except netwright.InputError as error:
        if any(found.code == "missing-file" for found in error.findings):
            return False
        raise
    except netwright.TrainingFault:
        if "/fault" not in ast.unparse(tree):  # to feed a fault's batch is to meet the fault again
            raise
    return True
