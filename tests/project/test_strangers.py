"""The tasks' own measures in the benchmark of verdicts, on answers whose agreement is known."""

import numpy as np
import pytest
from strangers import ddpm, detr, dinov2, ocr


def test_dice_is_the_worst_pictures_and_blank_maps_agree():
    blank, full, half = np.array([[[0, 0, 0, 0]], [[1, 1, 1, 1]], [[1, 1, 0, 0]]], bool)
    assert ocr.lowest_dice([blank, full], [blank, full]) == 1
    assert ocr.lowest_dice([blank, full], [blank, half]) == pytest.approx(2 / 3)
    assert ocr.lowest_dice([blank, full], [half, full]) == 0


def test_text_ignores_timing_but_not_a_doubled_letter():
    expected = [np.array([[5, 5, 0, 7], [5, 0, 5, 7]])]
    assert ocr.same_text(expected, [np.array([[0, 5, 7, 7], [5, 5, 5, 7]])]) == 0.5


@pytest.mark.parametrize(
    ("box", "share"),
    [
        ([3, 0.88, 0, 0, 0.5, 0.51], 1),
        ([4, 0.9, 0, 0, 0.5, 0.5], 0),
        ([3, 0.4, 0, 0, 0.5, 0.5], 0),
        ([3, 0.9, 0, 0, 0.5, 0.7], 0),
        ([np.nan] * 6, 0),
    ],
)
def test_confident_boxes_match_in_any_order(box, share):
    expected = np.array([[[3, 0.9, 0, 0, 0.5, 0.5], [1, 0.1, 0, 0, 1, 1]]])
    found = np.array([[[2, 0.2, 0, 0, 0.1, 0.1], box]])
    assert detr.matched_boxes([expected], [found]) == share
    assert detr.matched_boxes([found], [expected]) == share


def test_a_picture_is_not_its_own_neighbour():
    vectors = np.array([[1, 0], [1, 0.1], [0, 1], [0.1, 1]])
    assert dinov2.same_neighbour([vectors], [vectors * [[1], [2], [3], [4]]]) == 1
    assert dinov2.same_neighbour([vectors], [vectors[[0, 2, 1, 3]]]) == 0


def test_psnr_is_the_worst_pictures():
    pictures = np.zeros((2, 3, 4, 4))
    spoiled = pictures + np.reshape([0, 0.02], (2, 1, 1, 1))
    assert ddpm.lowest_psnr([pictures], [spoiled]) == pytest.approx(40)
