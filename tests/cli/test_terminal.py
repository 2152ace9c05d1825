"""What a person at a terminal sees: the bar and the help."""

import io
import re
from pathlib import Path

import pytest
import typer
from helpers import image_folder, small_job_file
from rich.console import Console

from netwright.cli import bar
from netwright.cli.app import app

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


def commands(group, path=()):
    for name, command in group.commands.items():
        is_group = hasattr(command, "commands")
        yield from commands(command, (*path, name)) if is_group else [((*path, name), command)]


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(bar, "PATIENCE", 0)


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, ["reading: 0/3"]), (False, [])])
def test_a_long_loop_has_a_bar_in_a_terminal_alone(terminal, is_terminal, shown):
    console = Console(file=io.StringIO(), force_terminal=is_terminal)
    assert list(bar.Bar(console).track("abc", "reading")) == ["a", "b", "c"]
    assert re.findall(r"reading: 0/3", console.file.getvalue())[:1] == shown


@pytest.mark.parametrize(
    ("line", "doing", "status"),
    [
        ("init images", "looking at the images", 0),
        ("check absent.yaml", "checking", 2),
        ("data pack images all.bin", "packing: 0/30", 0),
        ("data pack images all.rec --size 2x8x8", "packing: 0/30", 2),
    ],
)
def test_a_command_shows_its_work_and_gives_the_cursor_back(cli, terminal, line, doing, status):
    image_folder()
    out = cli(line, status=status).out
    assert doing in out
    assert out.rindex(SHOW_CURSOR) > out.rindex(HIDE_CURSOR)


def test_each_option_that_is_shown_has_its_help():
    for path, command in commands(typer.main.get_command(app)):
        assert command.help, path
        assert [p.name for p in command.params if not p.help and not p.hidden] == [], path


@pytest.mark.parametrize("line", ["-h", "train -h", "darknet detector train -h"])
def test_help_has_a_short_form(cli, line):
    assert "Usage" in cli(line).out


def test_the_help_leaves_out_the_options_that_do_not_concern_a_command(cli):
    assert "--engine" in cli("test --help").out
    assert "--engine" not in cli("show --help").out
    assert cli("show --engine reference --json", small_job_file()).json["layers"]


def test_init_leaves_out_spoilt_images_and_names_them(cli):
    image_folder()
    Path("images/top/0.png").write_bytes(Path("images/top/0.png").read_bytes()[:40])
    Path("images/top/page.jpg").write_text("<html>Not found</html>")
    made = cli("init images --json").json
    assert [Path(found["file"]).name for found in made["findings"]] == ["0.png", "page.jpg"]
    assert made["train"] + made["val"] == 29


def test_pack_takes_the_setting_that_its_refusal_suggests(cli):
    image_folder()
    Path("images/top/page.jpg").write_text("<html>Not found</html>")
    (found,) = cli("data pack images all.bin --json", status=2).json["findings"]
    setting = found["fix"].partition("--set ")[2]
    assert cli("data pack images all.bin --json --set", setting).json["records"] == 30


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("train small.yaml --epochs 3", "--set solver.epochs=VALUE"),
        ("train small.yaml --weight-decay=0.1", "--set solver.weight_decay=VALUE"),
        ("train small.yaml --set batch=4", "'data.batch'"),
        ("train small.yaml --seed", "--help"),
        ("train images", "netwright init"),
        ("predict train.npz images", "--weights"),
    ],
)
def test_a_newcomers_guess_is_shown_the_way(cli, line, fix):
    image_folder(count=3), small_job_file()
    command, *rest = line.split()
    (found,) = cli(command, "--json", *rest, status=2).json["findings"]
    assert fix in found["fix"]
