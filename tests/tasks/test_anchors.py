import numpy as np
import pytest

from netwright.tasks.anchors import fit_anchors, mean_iou


def test_small_boxes_get_anchors_as_large_ones_do():
    centres = np.array([[4, 4], [4, 12], [16, 6], [200, 150]])
    sizes = np.repeat(centres, 50, 0) * np.random.default_rng(1).uniform(0.9, 1.1, (200, 2))
    assert fit_anchors(sizes, 4) == pytest.approx(centres, rel=0.03)


def test_fewer_sizes_than_anchors_are_repeated():
    sizes = np.array([[3.0, 4], [3, 4], [8, 8]])
    anchors = fit_anchors(sizes, 5)
    assert anchors.shape == (5, 2)
    assert mean_iou(sizes, anchors) == 1


def test_the_overlap_is_that_of_boxes_with_one_centre():
    assert mean_iou(np.array([[2.0, 4]]), np.array([[4.0, 2], [1, 1]])) == pytest.approx(1 / 3)
