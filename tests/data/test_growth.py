"""Work is counted here, and never timed. benchmarks/growth.py times it, at full size."""

import cProfile
import json
import runpy
import tempfile
import tracemalloc
from contextlib import chdir
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import ROOT, image_folder, metrics, small_job_file, write

from netwright.data.datasets import images, records
from netwright.data.datasets.sources import open_dataset
from netwright.formats.dialects import read_weights
from netwright.formats.native.folder import RunFolder
from netwright.io import hdf5
from netwright.model import saving
from netwright.model.opening import open_model
from netwright.model.weights import InitialWeights
from netwright.spec.data_source import DataSource
from netwright.train import run_writer

GROWTH = runpy.run_path(str(ROOT / "benchmarks" / "growth.py"))
NETS = {inputs.name.split()[0]: inputs for inputs in GROWTH["nets"]()}


def calls(function, *arguments):
    with cProfile.Profile() as profile:
        function(*arguments)
    return sum(entry.callcount for entry in profile.getstats())


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def counted(monkeypatch, owner, name):
    """The results of each call."""
    results, original = [], getattr(owner, name)

    def counting(*arguments, **keywords):
        results.append(original(*arguments, **keywords))
        return results[-1]

    monkeypatch.setattr(owner, name, counting)
    return results


def square_term(count_for, layers):
    """The `a` of `a * n**2 + b * n + c` calls. A walk over all layers for each layer makes it 1."""
    _, first, second, third = (count_for(layers * times) for times in (1, 1, 2, 3))
    return (third - 2 * second + first) / (2 * layers**2)


@pytest.mark.parametrize("dialect", NETS)
def test_a_layer_and_its_weights_take_as_many_calls_as_the_one_before(dialect):
    text, file, weights = GROWTH["NETS"][dialect]

    def save_and_load():
        model = open_model(file, "test")
        saving.save(model, InitialWeights(model).arrays(), Path(weights))
        assert read_weights(Path(weights), model.layout).arrays.keys() == model.parameters.keys()

    def count_for(layers):
        write(file, text(layers))
        return calls(save_and_load)

    GROWTH["write_datasets"]()
    assert square_term(count_for, 10) < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("command", NETS["native"].commands)
def test_in_each_command_a_layer_takes_as_many_calls_as_the_one_before(cli, command):
    def count_for(layers):
        with chdir(tempfile.mkdtemp(dir=".")):
            NETS["native"].write(layers)
            return calls(cli, NETS["native"].commands[command])

    assert square_term(count_for, 60) < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("dialect", NETS)
def test_every_command_takes_1500_layers(cli, dialect):
    NETS[dialect].write(1500)
    for line in NETS[dialect].commands.values():
        assert "internal-error" not in cli(line, "--json").codes


def test_a_list_is_parsed_once_to_train_and_not_to_predict(cli, monkeypatch):
    GROWTH["write_list"](lines := 5000)
    entries = counted(monkeypatch, images, "Entry")
    cli("predict run images/n01440764_00000.png")
    assert len(entries) < lines / 4
    cli("train job.yaml --steps 1")
    assert lines <= len(entries) < 1.5 * lines


def test_a_long_list_gives_all_its_class_names_though_it_starts_with_numbers(cli):
    file = next(image_folder(count=1).rglob("*.png"))
    labels = [*"0123456789" * 300, *"ab" * 400, "rare"]
    GROWTH["write_job"]("train.txt", (1, 8, 8))
    write("train.txt", "".join(f"{file} {label}\n" for label in labels))
    cli("convert job.yaml whole.yaml --no-verify")
    assert "9, a, b, rare]" in Path("whole.yaml").read_text().replace("'", "")


@pytest.mark.parametrize("kind", ["lmdb", "kvfile", "recordio", "h5", "npy", "idx"])
def test_a_dataset_is_read_a_record_at_a_time(kind):
    GROWTH["write_dataset"](kind, 100)
    data_source = DataSource(
        source=f"train.{kind}", labels="labels.npy" if kind in ("npy", "idx") else None
    )

    def read_all():
        dataset = open_dataset(data_source)
        assert sum(dataset.sample(index)[1] for index in range(len(dataset))) == 50

    assert peak_bytes(read_all) < 100 * 3 * 128 * 128 / 5


def test_a_list_of_hdf5_files_keeps_few_of_them_open(monkeypatch):
    monkeypatch.setattr(records, "_OPEN_FILES", 3)
    for number in range(12):
        hdf5.write(Path(f"{number}.h5"), {"data": np.ones((2, 4)), "label": np.full(2, number)})
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET)
    dataset = open_dataset(
        DataSource(source=str(write("all.txt", "".join(f"{n}.h5\n" for n in range(12)))))
    )
    order = np.random.default_rng(0).permutation(24)
    assert dataset.read(order)[1].tolist() == (order // 2).tolist()
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET) <= before + 2 * 3


def test_a_resumed_run_does_not_load_its_logs():
    row = json.dumps({"step": 1, "phase": "train", "note": "x" * 1000})
    log = write("run/metrics.jsonl", f'{row}\n{{"step": 2}}\n' * 2000 + '{"step": 1, "pha')
    assert peak_bytes(run_writer._keep, log, lambda entry: entry["step"] < 2) < 200_000
    assert metrics("run") == [json.loads(row)] * 2000


def test_a_checkpoint_does_not_list_the_earlier_ones(cli, monkeypatch):
    listings = counted(monkeypatch, RunFolder, "checkpoints")
    cli("train --out run", small_job_file(steps=10, checkpoint=1))
    assert len(list(Path("run/checkpoints").iterdir())) == 10
    assert sum(map(len, listings)) <= 10
