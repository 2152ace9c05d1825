"""The float runtimes to compare with. Importing this file loads none of them."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

OPENCV_4 = Path(sys.prefix, "opencv4")
"""Where `make benchmark` installs OpenCV 4, since netwright itself runs on the newest one."""


def onnx_runtime(file: Path, x: np.ndarray) -> Callable[[], object]:
    """Set up ONNX Runtime on an exported file, with a thread for each core."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {"data": x})


def opencv_4(net: Path, weights: Path, x: np.ndarray) -> Callable[[], object]:
    """Set up OpenCV 4 on the original files, through its own readers."""
    sys.path.insert(0, str(OPENCV_4))
    import cv2

    assert cv2.__version__.startswith("4."), "run `make benchmark`"
    model = cv2.dnn.readNet(str(weights), str(net))
    outputs = model.getUnconnectedOutLayersNames()

    def run() -> object:
        model.setInput(x)
        return model.forward(outputs)

    return run
