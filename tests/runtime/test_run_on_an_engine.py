"""`run` with an engine's manifest, ranges and calls in flight. The stand-in is no run on a GPU."""

import json
from pathlib import Path

import numpy as np
import pytest
import scenes
import stand_in_tensorrt
from PIL import Image

import trtsmith


def test_answers_stay_with_their_files_up_to_a_damaged_one(request):
    options = {"batch": "1:2:4", "frames": "32,64", "decode": "boxes", "exact_budget": 0}
    stand_in_tensorrt.build(scenes.detector(), Path("m.engine"), precision="fp32", **options)
    request.getfixturevalue("stand_in")  # The build must not see its GPU.
    Path("in").mkdir()
    made = [scenes.scene(8 + 8 * (index % 3), index % 4) for index in range(15)]
    for index, (pixels, _) in enumerate(made):
        Image.fromarray(pixels).save(f"in/{index:02}.png")
    Path("in/13.png").write_text("junk")
    with pytest.raises(trtsmith.InputError, match=r"^'in/13\.png' is not an image.*\(13\)"):
        trtsmith.run("m.engine", "in", "out.json")
    answers = json.loads(Path("out.partial.json").read_text())
    assert [each["file"] for each in answers] == [f"{index:02}.png" for index in range(13)]
    np.testing.assert_allclose([a["boxes"] for a in answers], [[b] for _, b in made[:13]], atol=0.1)
