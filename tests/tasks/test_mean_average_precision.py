import json

import numpy as np
import pytest
from helpers import CORPUS, needs_corpus, refused

from netwright.spec.solver import MeanPrecision
from netwright.tasks.mean_average_precision import (
    ImageBoxes,
    average_precision,
    mean_average_precision,
    require_coco,
)

A, B = [0, 0, 10, 10], [20, 0, 30, 10]


def scene(found=(), truths=(), difficult=()):
    return ImageBoxes(*map(np.reshape, (found, truths, difficult), [(-1, 6), (-1, 5), (-1, 5)]))


def judged(*scenes, labels=(0,), **rules):
    return mean_average_precision(scenes, labels, MeanPrecision(**rules))


@pytest.mark.parametrize(
    ("points", "expected"), [(0, (1 + 3 / 4 + 3 / 4) / 4), (11, (3 * 1 + 5 * 3 / 4) / 11), (1, 1)]
)
def test_each_recall_has_the_best_precision_at_or_beyond_it(points, expected):
    hits = np.array([True, False, True, True, False])
    assert average_precision(hits, 4, points) == pytest.approx(expected)


def test_the_higher_score_wins_a_truth_whatever_the_order():
    result = judged(scene([[0, 0.1, *A], [0, 0.9, 0, 0, 10, 8], [0, 0.5, *A]], [[0, *A], [0, *B]]))
    assert (result.map, result.boxes) == (0.5, 3)
    assert result.counts.metrics() == pytest.approx(
        {"tp": 1, "fp": 1, "fn": 1, "precision": 0.5, "recall": 0.5, "f1": 0.5, "average_iou": 0.4}
    )


def test_a_box_never_falls_back_on_its_second_truth():
    result = judged(scene([[0, 0.9, *A], [0, 0.8, *A]], [[0, *A], [0, 0, 0, 10, 9]]))
    assert result.counts[:3] == (1, 1, 1)


def test_a_match_needs_the_class_the_image_and_more_than_the_overlap():
    wrong = scene([[1, 0.9, *A], [0, 0.9, 0, 0, 10, 5]], [[0, *A]]), scene([[0, 0.9, *A]])
    assert judged(*wrong, labels=(0, 1)).counts[:3] == (0, 3, 1)
    assert judged(*wrong, labels=(0, 1), overlap=0.49).counts[:3] == (1, 2, 0)


def test_equal_scores_give_one_answer_in_any_order():
    right, wrong = scene([[0, 1, *A]], [[0, *A]]), scene([[0, 1, *A]])
    assert judged(right, wrong).map == judged(wrong, right).map == 0.5


def test_a_class_without_truths_counts_as_zero():
    assert judged(scene([[0, 0.9, *A]], [[0, *A]]), labels=(0, 1)).map == 0.5


def test_a_box_on_a_difficult_object_is_dropped():
    found = [[0, 0.9, *B], [0, 0.8, *A]]
    assert judged(scene(found, [[0, *A]], [[0, *B]])).map == 1
    assert judged(scene(found, [[0, *A]], [[1, *B]])).map == 0.5


@pytest.mark.filterwarnings("error")
def test_boxes_without_a_size_or_an_end_are_wrong():
    found = [[0, 0.9, -np.inf, 0, np.inf, 10], [0, 0.8, 5, 5, 5, 5]]
    assert judged(scene(found, [[0, *A], [0, 5, 5, 5, 5]])).counts[:3] == (0, 2, 2)


def test_coco_averages_over_ten_overlaps(capsys):
    coco = judged(scene([[0, 0.9, 0, 0, 10, 7.2]], [[0, *A]]), coco=True).coco
    assert [coco[name] for name in ("ap", "ap50", "ap75", "ar1")] == pytest.approx([0.5, 1, 0, 0.5])
    assert coco["ap_large"] is None
    assert judged(scene([], [[0, *A]]), coco=True).coco["ap"] == 0
    assert not capsys.readouterr().out


def test_the_extra_is_named_where_it_is_missing(monkeypatch):
    monkeypatch.setattr("netwright.tasks.mean_average_precision.find_spec", lambda name: None)
    (found,) = refused(require_coco, MeanPrecision(coco=True))
    assert "netwright[coco]" in found.fix


@needs_corpus
def test_darknets_own_boxes_give_its_figures():
    def corners(boxes):
        return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])

    bccd, scenes = CORPUS / "bccd", []
    rows = dict(np.load(bccd / "map" / "valid_detections.npz"))
    found = np.column_stack([rows["label"], rows["score"], corners(rows["box"])])
    for index, line in enumerate((bccd / "valid.txt").read_text().split()):
        lines = np.loadtxt((bccd / line).with_suffix(".txt"), ndmin=2)
        truths = np.column_stack([lines[:, 0], corners(lines[:, 1:])])
        scenes.append(scene(found[rows["picture"] == index], truths))
    for run in json.loads((bccd / "map" / "map.json").read_text())["runs"]:
        result = judged(*scenes, labels=range(3), overlap=run["iou_thresh"], points=run["points"])
        assert result.map == pytest.approx(run["mAP"], abs=1e-6)
        assert [round(100 * each.ap, 2) for each in result.classes] == run["ap_percent"]
    # Darknet prints 1004: there a box below the threshold may take a truth first.
    assert judged(*scenes, labels=range(3)).counts[:3] == (1006, 883, 132)
