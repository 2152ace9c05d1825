"""A prediction sees transparency and deep values as training saw them."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import netwright


@pytest.mark.parametrize("is_deep", [False, True])
def test_a_file_and_its_array_are_decoded_as_the_job_says(is_deep):
    line = np.eye(4, dtype=np.uint8)
    image = (
        np.uint16(1020 - 1020 * np.uint16(line))
        if is_deep
        else 255 * np.dstack([0 * line] * 3 + [line])
    )
    cv2.imwrite("a.png", image)
    job = {
        "inputs": {"data": [1, 1, 4, 4]},
        "preprocess": {"decoding": {"integer_range": [0, 1020]}},
        "layers": [{"flatten": {"name": "seen"}}],
    }
    seen = netwright.load(job).infer([Path("a.png"), image])["seen"]
    assert seen.tolist() == [(255 - 255 * line).ravel().tolist()] * 2
