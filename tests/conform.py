#!/usr/bin/env python3
"""Hold netwright to the answers of the original frameworks.

    conform.py FOLDER... [--via native|onnx] [--engine tuned|reference|auto]

Runs every case.json below the folders (reference/README.md gives the form), prints a
line for each case that fails and a count last. Exits 0 when all that ran pass.

--via native converts a forward case first, and saves and reopens a train case
half way. --via onnx exports the forward cases and runs them in ONNX Runtime.
"""

import argparse
import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import netwright

Arrays = dict[str, np.ndarray]
Case = dict[str, Any]
FORWARD_TOLERANCE = 1e-4
TRAIN_TOLERANCE = 1e-3


class Mismatch(Exception):
    """netwright's answer differs from the original framework's."""


def norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(array, np.float64).ravel()))


def require_close(
    name: str, got: ArrayLike, want: ArrayLike, tolerance: float, floor: float = 1e-12
) -> None:
    """Compare by relative error. Axes of length 1 are ignored; NaN never passes."""
    got = np.squeeze(np.asarray(got, np.float64))
    want = np.squeeze(want)
    if got.shape != want.shape:
        raise Mismatch(f"{name}: shape {got.shape}, expected {want.shape}")
    error = norm(got - want) / max(norm(want), floor)
    if not error <= tolerance:
        raise Mismatch(f"{name}: relative error {error:.2g} > {tolerance:g}")


def read_arrays(path: str) -> Arrays:
    with np.load(path) as stored:
        return dict(stored)


def run_onnx(path: str, inputs: Arrays) -> Arrays:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs_by_name = {i.name: inputs[i.name].astype(np.float32) for i in session.get_inputs()}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs_by_name), strict=True))


def check_forward(case: Case, via: str | None, engine: str) -> None:
    """Compare a case's outputs with the original's."""
    inputs = read_arrays("inputs.npz")
    expected = read_arrays("expected.npz")
    # A converted file may fix its sizes, and the model's own are often others or missing.
    shapes = {name: array.shape for name, array in inputs.items()} if via else None
    net = netwright.load(case["model"], weights=case.get("weights"), shapes=shapes, engine=engine)
    if via == "native":
        net.save("converted.yaml")
        net = netwright.load("converted.yaml", engine=engine)
    if via == "onnx":
        for name in case.get("onnx_omits", []):
            del expected[name]
        net.save("converted.onnx", inputs=list(inputs), outputs=list(expected))
        got = run_onnx("converted.onnx", inputs)
    else:
        got = net.predict(inputs, outputs=list(expected))
    for name, want in expected.items():
        require_close(name, got[name], want, case.get("tolerance", FORWARD_TOLERANCE))


def check_train(case: Case, via: str | None, engine: str) -> None:
    """Compare each step's loss, and the total update of each weight, with the original's."""
    tolerance = case.get("tolerance", TRAIN_TOLERANCE)
    first, last = (
        netwright.load(case["model"], weights=case[key], phase="train", engine=engine).weights()
        for key in ("weights", "final_weights")
    )
    batches = read_arrays(case["batches"]) if case.get("batches") else None
    start = {"resume": case["resume"]} if case.get("resume") else {"weights": case["weights"]}
    settings = {f"solver.{key}": value for key, value in case.get("settings", {}).items()}
    trainer = netwright.Trainer(case["job"], settings=settings, engine=engine, **start)

    for step in range(case["steps"]):
        if via == "native" and step == case["steps"] // 2:
            trainer.save("halfway")
            trainer = netwright.Trainer("halfway", engine=engine)
        batch = {name: rows[step] for name, rows in batches.items()} if batches else None
        require_close(f"loss at step {step}", trainer.step(batch), case["loss"][step], tolerance)

    updates = {name: last[name] - first[name] for name in last}
    # Both ends were read by the product, so a tensor that it leaves out would go unchecked.
    changed = sum(update.size for update in updates.values() if update.any())
    if changed < case["changed_values"]:
        raise Mismatch(f"weights() shows {changed} of {case['changed_values']} changed values")
    largest = max(map(norm, updates.values()))
    trained = trainer.net.weights()
    for name, update in updates.items():
        # An update that is all rounding (a bias before batch norm) is held to a floor.
        floor = max(1e-3 * largest, 1e-6 * norm(last[name]) / tolerance)
        require_close(f"update of {name}", trained[name] - first[name], update, tolerance, floor)


def run_case(folder: Path, case: Case, via: str | None, engine: str) -> None:
    """Run in a scratch copy of the case, and of the files beside it, which it may name."""
    with tempfile.TemporaryDirectory() as scratch:
        for file in filter(Path.is_file, folder.parent.iterdir()):
            shutil.copyfile(file, Path(scratch, file.name))
        copy = shutil.copytree(folder, Path(scratch, folder.name), copy_function=shutil.copyfile)
        copy.chmod(0o700)  # the original may be read-only
        with contextlib.chdir(copy):
            if case["kind"] == "forward":
                check_forward(case, via, engine)
            else:
                check_train(case, via, engine)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--via", choices=["native", "onnx"])
    parser.add_argument("--engine", choices=["tuned", "reference", "auto"], default="tuned")
    args = parser.parse_args()
    for folder in args.folders:
        if not folder.is_dir():
            parser.error(f"no such folder: {folder}")

    passed = failed = skipped = 0
    for file in sorted(f for folder in args.folders for f in folder.rglob("case.json")):
        case = json.loads(file.read_text())
        if args.via == "onnx" and case["kind"] != "forward":
            continue
        if args.via == "onnx" and not case.get("onnx", True):
            skipped += 1
            continue
        try:
            run_case(file.parent.resolve(), case, args.via, args.engine)
            passed += 1
        except Exception as error:
            print(f"{file.parent}: {type(error).__name__}: {error}")
            failed += 1
    print(f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else ""))
    return 0 if passed and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
