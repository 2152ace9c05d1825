"""Output in a narrow encoding, and output that nobody reads any more."""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from helpers import small_job, small_job_file, write

from netwright.cli.main import run
from netwright.cli.output import Output

NAME = "слой層é"


def printed(encoding, *arguments):
    """The status, and what both streams got."""
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    with redirect_stdout(stream), redirect_stderr(stream):
        status = run(arguments)
    return status, stream.buffer.getvalue().decode(encoding)


def named_job():
    job = small_job(steps=2, check=False) | {"name": NAME}
    job["layers"][0] = {"conv": {"filters": 4, "name": NAME}}
    return str(write("job.yaml", json.dumps(job)))


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp1251", "cp932", "utf-8"])
def test_a_table_keeps_its_columns_and_escapes_only_what_the_encoding_lacks(encoding):
    status, text = printed(encoding, "show", named_job())
    assert status == 0
    (row,) = (line for line in text.splitlines() if " conv " in line)
    assert row.startswith(NAME.encode(encoding, "backslashreplace").decode(encoding))
    if encoding in ("ascii", "cp1252", "cp1251"):
        assert row.index(" conv ") == text.splitlines()[2].index(" type ")


@pytest.mark.parametrize(
    ("line", "status", "shown"),
    [
        ("train job.yaml --engine reference --monitor 1", 0, r"Training \u0441"),
        ("show 層.yaml", 2, r"\u5c64.yaml"),
        ("train --help", 0, "Usage"),
    ],
)
@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_findings_and_help_fit_any_encoding(monkeypatch, is_terminal, line, status, shown):
    named_job()
    if is_terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
    ended, text = printed("cp1252", *line.split())
    assert ended == status
    assert shown in text


def test_only_a_terminal_folds_a_table(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    rows = [["x" * 100, "7"], ["[bold]y", "1,000"]]
    Output().table(["name", ">count"], rows)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines[2:]] == rows
    assert len(lines[2]) == len(lines[3])

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    Output().table(["name", ">count"], rows)
    body = capsys.readouterr().out.splitlines()[2:]
    assert max(map(len, body)) <= 30
    assert "".join(body).count("x") == 100


@pytest.mark.parametrize("kind", ["pipe", "openpty"])
def test_a_run_outlives_the_reader_of_its_output(kind):
    if not hasattr(os, kind):
        pytest.skip("needs a pseudo-terminal")
    reader, writer = getattr(os, kind)()

    class Abandoned(io.TextIOWrapper):
        def write(self, text):
            if "Training" in text:
                os.close(reader)
            return super().write(text)

    with Abandoned(io.FileIO(writer, "w")) as stream, redirect_stdout(stream):
        status = run(["train", str(small_job_file(check=False)), "--out=run", "--engine=reference"])
    assert status == 0
    assert Path("run/weights.safetensors").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_no_lost_reader():
    with io.TextIOWrapper(io.FileIO("/dev/full", "w")) as stream, redirect_stdout(stream):
        assert run(["show", str(small_job_file())]) == 1
