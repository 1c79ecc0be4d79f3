"""The scale that a mean and a deviation are given in."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtsmith
from trtsmith.formats.carried import STEPS, carried_steps
from trtsmith.formats.manifest import Manifest

FIXTURES = Path(__file__).parents[2] / "fixtures"


def white(**options):
    Image.new("RGB", (4, 4), "white").save("a.png")
    return np.unique(next(trtsmith.read_data("a.png", (1, 3, 4, 4), **options))).item()


def test_a_small_deviation_with_no_mean_needs_its_scale():
    with pytest.raises(trtsmith.InputError, match="--pixel-scale 1 or --pixel-scale 255"):
        white(std=2)
    assert [white(std=2, pixel_scale=each) for each in (1, 255)] == [0.5, 127.5]
    assert [white(std=0.5), white(std=255), white(pixel_scale=255)] == [2, 1, 255]


@pytest.mark.parametrize(("release", "scale"), [("edcc3db", 1), ("a941e84", 255)])
def test_a_stored_one_keeps_the_meaning_of_its_release(release, scale):
    document = json.loads((FIXTURES / release / "m.engine.json").read_text())
    document["preprocessing"] |= {"mean": None, "std": [2.0]}
    assert Manifest.of(document).preprocessing.white == scale


def test_so_does_that_of_an_exported_file():
    document = json.loads((FIXTURES / "steps-1.json").read_text())
    document["preprocessing"] |= {"mean": None, "std": [2.0]}
    assert carried_steps({STEPS: json.dumps(document)}).preprocessing.white == 255
