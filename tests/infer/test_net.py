import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, error, noise, refused, same_arrays, save_image, small_job, stripes
from PIL import Image

import netwright


@pytest.fixture
def net():
    return netwright.load(small_job())


def test_loads_without_its_data():
    job = small_job()
    Path("train.npz").unlink()
    Path("test.npz").unlink()
    assert netwright.load(job).shapes["max_pool1"] == (8, 4, 4, 4)


def test_shapes_override_the_files():
    net = netwright.load(small_job(), shapes={"data": (2, 3, 12, 12)})
    assert net.shapes["max_pool1"] == (2, 4, 6, 6)


def test_weights_are_copies_and_can_be_set(net):
    weights = net.weights()
    weights["conv1.weight"] += 1
    assert not same_arrays(net.weights(), weights)
    net.set_weights(weights)
    assert same_arrays(net.weights(), weights)


def test_a_refused_weight_sets_none(net):
    before = net.weights()
    (fault,) = refused(net.set_weights, {"conv1.bias": np.ones(4), "dense1.bias": np.ones(4)})
    assert fault.layer == "dense1"
    assert same_arrays(net.weights(), before)


def test_any_value_can_be_fed_or_asked_for(net):
    whole = net.predict({"data": noise(5, 1, 8, 8)}, ["conv1", "batch_norm1", "relu1", "dense1"])
    assert np.array_equal(whole["relu1"], np.maximum(whole["batch_norm1"], 0))
    rest = net.predict({"conv1": whole["conv1"]})
    assert list(rest) == ["dense1"]
    assert error(rest["dense1"], whole["dense1"]) < 1e-6


def test_predict_leaves_its_inputs_alone(net):
    x = noise(2, 4, 8, 8)
    net.predict({"batch_norm1": x})
    assert np.array_equal(x, noise(2, 4, 8, 8))


def test_any_image_size_that_the_weights_allow(net):
    assert net.predict({"data": noise(1, 1, 20, 10)}, ["max_pool1"])["max_pool1"].shape == (
        1,
        4,
        10,
        5,
    )
    (fault,) = refused(net.predict, {"data": noise(1, 1, 20, 10)})
    assert (fault.layer, fault.code) == ("dense1", "shape-mismatch")


def test_a_data_source_gives_its_next_batch(net):
    images, _ = stripes(21, seed=21)
    for first in (0, 8):
        assert (
            error(net.predict({}, ["data"])["data"], (images[first : first + 8] - 75.0) / 50) < 1e-6
        )


def test_unknown_names_get_a_suggestion(net):
    assert "dense1" in refused(net.predict, {"data": noise(1, 1, 8, 8)}, ["dens1"])[0].fix


def test_classify_prepares_files_and_arrays_as_the_job_says(net):
    images, _ = stripes(2)
    scores = net.predict({"data": (images - 75.0) / 50})["dense1"]
    want = torch.from_numpy(scores).softmax(1).numpy()
    file = save_image("a.png", np.dstack([images[0, 0].repeat(2, 0).repeat(2, 1)] * 3))
    for answers, row in zip(net.classify([file, images[1, 0]], top=2), want, strict=True):
        assert [each["label"] for each in answers] == np.argsort(-row)[:2].tolist()
        assert answers[0]["score"] == pytest.approx(row.max(), abs=1e-5)
        assert answers[0]["name"] == ["top", "middle", "bottom"][row.argmax()]
    assert len(net.classify(file)) == len(net.classify(images[0, 0])) == 1
    assert len(net.classify(images)) == 2


def test_a_saved_net_can_move_with_its_weights_and_mean():
    job = small_job()
    np.save("mean.npy", 75 + noise(1, 8, 8))
    job["data"]["mean"] = "mean.npy"
    net, (images, _) = netwright.load(job), stripes(1)
    want = net.classify(images)
    net.save("out/net.yaml")
    Path("mean.npy").unlink()
    Path("out").rename("moved")
    assert netwright.load("moved/net.yaml").classify(images) == want


@pytest.mark.parametrize("suffix", [".safetensors", ".ckpt"])
def test_weights_alone(net, suffix):
    net.set_weights({name: 1 + abs(noise(*x.shape)) for name, x in net.weights().items()})
    net.save(f"w{suffix}")
    again = netwright.load(small_job(), f"w{suffix}").weights()
    assert all(error(again[name], array) < 1e-6 for name, array in net.weights().items())


def test_a_cut_keeps_the_tensors_that_it_shares():
    shared = {"units": 4, "name": "second", "params": {"weight": {"share": "first.weight"}}}
    layers = [{"dense": {"units": 4, "name": "first"}}, "tanh", {"dense": shared}, "relu"]
    net = netwright.load({"inputs": {"x": [2, 4]}, "layers": layers})
    net.save("cut.yaml", inputs=["tanh1"], outputs=["second"])
    cut, inputs = netwright.load("cut.yaml"), {"tanh1": noise(2, 4)}
    assert list(cut.shapes) == ["tanh1", "second"]
    assert same_arrays(cut.predict(inputs), net.predict(inputs, ["second"]))


def test_module(net):
    x, module = noise(3, 1, 8, 8), net.module()
    assert module.state_dict().keys() == net.weights().keys()
    assert error(module(torch.from_numpy(x)).detach(), net.predict({"data": x})["dense1"]) < 1e-5


def test_a_layer_that_the_weights_leave_out_does_not_run(net):
    net.save("w.safetensors")
    job, inputs = small_job(), {"data": noise(2, 1, 8, 8)}
    job["layers"][5] = {"dense": {"units": 3, "name": "head"}}
    with pytest.warns(UserWarning, match="head"):
        renamed = netwright.load(job, "w.safetensors")
    for use in (
        lambda: renamed.predict(inputs),
        lambda: renamed.classify(np.zeros((8, 8))),
        lambda: renamed.infer(np.zeros((8, 8))),
        lambda: renamed.save("whole.caffemodel"),
        lambda: renamed.save("whole.onnx"),
        renamed.module,
    ):
        assert [(found.code, found.layer) for found in refused(use)] == [
            ("missing-weights", "head")
        ]

    assert same_arrays(renamed.predict(inputs, ["conv1"]), net.predict(inputs, ["conv1"]))
    renamed.save("backbone.yaml", outputs=["conv1"])
    renamed.save("whole.yaml")
    with pytest.warns(UserWarning, match="head"):
        assert refused(netwright.load("whole.yaml").predict, inputs)[0].layer == "head"
    renamed.set_weights({"head.weight": net.weights()["dense1.weight"]})
    assert "bias" in refused(renamed.predict, inputs)[0].message
    renamed.set_weights({"head.bias": net.weights()["dense1.bias"]})
    assert error(renamed.predict(inputs)["head"], net.predict(inputs)["dense1"]) == 0


def test_a_net_whose_weights_file_is_absent_does_not_run():
    with pytest.warns(UserWarning, match="gone"):
        net = netwright.load(small_job() | {"weights": "gone.safetensors"})
    assert refused(net.predict, {"data": noise(2, 1, 8, 8)})[0].code == "missing-file"


def test_infer_prepares_images_and_gives_any_output(net):
    images, _ = stripes(11)
    want = net.predict({"data": (images - 75.0) / 50}, ["conv1", "dense1"])
    got = net.infer((image[0] for image in images), ["conv1", "dense1"])
    assert all(error(got[name], want[name]) < 1e-6 for name in want)
    assert list(net.infer(images[0, 0])) == ["dense1"]
    assert net.infer([])["dense1"].shape == (0, 3)


def test_an_unreadable_image_raises_or_is_handed_to_on_error(net):
    images, skipped = [np.zeros((8, 8)), "absent.png", np.ones((8, 8))], []
    assert refused(net.classify, images)[0].file == "absent.png"
    answers = net.classify(images, on_error=lambda image, _: skipped.append(image))
    assert (answers, skipped) == (net.classify(images[::2]), ["absent.png"])


def test_threads_get_each_batch_of_the_data_once(net):
    def batch_sum(net):
        return net.predict({}, ["data"])["data"].sum()

    alone = netwright.load(small_job())
    with ThreadPoolExecutor(4) as pool:
        sums = sorted(pool.map(batch_sum, [net] * 12))
    assert sums == sorted(batch_sum(alone) for _ in range(12))


def test_a_used_net_is_pickled_with_its_place_in_the_data(net):
    net.predict({}, ["dense1"])
    twin = pickle.loads(pickle.dumps(net))
    assert same_arrays(twin.predict({}, ["dense1"]), net.predict({}, ["dense1"]))


def test_weights_of_another_size_or_net_are_refused(net):
    net.save("w.safetensors")
    wider = small_job()
    wider["layers"][5] = {"dense": 7}
    assert "3x64" in refused(netwright.load, wider, "w.safetensors")[0].message
    other = {"inputs": {"x": [1, 2]}, "layers": [{"dense": {"units": 2, "name": "a"}}]}
    assert refused(netwright.load, other, "w.safetensors")[0].code == "weights-mismatch"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"<!DOCTYPE html><html>", "HTML"), (b"version https://git-lfs", "LFS")],
)
def test_what_a_bad_weights_file_seems_to_be(content, cause):
    Path("w").write_bytes(content)
    assert cause in refused(netwright.load, small_job(), "w")[0].message


def test_a_layer_too_large_for_memory_is_refused():
    job = {"inputs": {"x": [1, 10**6]}, "layers": [{"dense": 10**7}]}
    (fault,) = refused(netwright.load, job)
    assert (fault.code, fault.layer) == ("too-large", "dense1")


@pytest.mark.parametrize(
    "last", ["relu", {"softmax": {"axis": 0}}, {"batch_norm": {"acts_as": "train"}}]
)
def test_a_large_batch_is_cut_into_portions_only_where_that_changes_nothing(last, monkeypatch):
    monkeypatch.setattr("netwright.infer.chunks.VALUES_AT_ONCE", 20)
    job, inputs = {"inputs": {"x": [1, 6]}, "layers": [{"dense": 4}, last]}, {"x": noise(7, 6)}
    got, want = (
        netwright.load(job, engine=engine).predict(inputs) for engine in ("tuned", "reference")
    )
    assert error(*got.values(), *want.values()) < 1e-6


def test_load_takes_the_preprocessing_and_the_classes():
    job = {"inputs": {"data": [1, 3, 2, 2]}, "layers": ["global_pool", "flatten"]}
    net = netwright.load(job, mean=[1, 2, 3], scale=0.5, bgr=True, names=["b", "g", "r"])
    image = np.full((5, 7, 3), [30, 20, 10], np.uint8)
    assert net.infer(image)["flatten1"].tolist() == [[4.5, 9, 13.5]]
    assert net.classify(image)[0][0] == {"label": 2, "name": "r", "score": 13.5}


def test_a_strict_net_does_not_run_on_initial_weights():
    (fault,) = refused(netwright.load(small_job(), strict=True).classify, np.zeros((8, 8)))
    assert fault.code == "missing-weights" and "weights=" in fault.fix


def test_an_image_may_be_pillows_or_have_its_channels_first():
    net = netwright.load({"inputs": {"data": [4, 3, 6, 6]}, "layers": [{"conv": 2}]})
    palette = Image.fromarray((noise(9, 11, 3) * 40 + 120).astype(np.uint8)).quantize(8)
    pixels = np.asarray(palette.convert("RGB"))
    for image in (palette, [palette], pixels.transpose(2, 0, 1), torch.tensor(pixels)):
        assert same_arrays(net.infer(image), net.infer(pixels))


def test_a_net_reads_its_mean_file_once():
    np.save("mean.npy", noise(1, 8, 8))
    net = netwright.load({"inputs": {"data": [1, 1, 8, 8]}, "layers": ["abs"]}, mean="mean.npy")
    want = net.infer(np.zeros((8, 8)))
    Path("mean.npy").unlink()
    for each in (net, pickle.loads(pickle.dumps(net))):
        assert same_arrays(each.infer(np.zeros((8, 8))), want)


def test_the_callers_pytorch_modes_change_nothing(net):
    inputs = {"data": noise(2, 1, 8, 8)}
    with torch.inference_mode():
        twin = netwright.load(small_job())
        twin.predict(inputs)
    twin.set_weights({k: torch.nn.Parameter(torch.tensor(x)) for k, x in net.weights().items()})
    with torch.autocast("cpu"):
        got = twin.predict(inputs)
    assert same_arrays(got, net.predict(inputs))


@pytest.mark.parametrize("call", [netwright.load, netwright.Trainer])
@pytest.mark.parametrize("mistake", [{"settings": ["solver.lr=1"]}, {"shapes": (1, 1, 8, 8)}])
def test_an_argument_of_the_wrong_type_gets_an_example(call, mistake):
    (fault,) = refused(call, small_job(), **mistake)
    assert fault.file == f"{next(iter(mistake))}=" and "a dict such as" in fault.message


def test_a_loaded_net_is_no_model_file(net):
    assert "net.save" in refused(netwright.convert, net, "net.onnx")[0].fix


def test_a_detector_does_not_classify():
    net = netwright.load(ROOT / "tests/stored/model-1-detector/net.yaml")
    (fault,) = refused(net.classify, np.zeros((8, 8, 3)))
    assert (fault.code, fault.fix) == ("no-classes", "use net.detect")
