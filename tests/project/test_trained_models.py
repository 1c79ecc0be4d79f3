"""Real weights on real data. Models are downloaded, unless TRTSMITH_MODELS names their folder."""

import os
from pathlib import Path

import models
import numpy as np
import pytest
import trained

import trtsmith

pytestmark = [pytest.mark.gpu, pytest.mark.network]


@pytest.fixture
def folder(tmp_path):
    return Path(os.environ.get("TRTSMITH_MODELS", tmp_path))


def test_resnet18_in_fp16_agrees_on_photos_at_every_batch(folder):
    pytest.importorskip("torch")
    pytest.importorskip("skimage")
    source, data = trained.prepare("resnet18", folder)
    result = trtsmith.build(source, "m.engine", batch="1:8:32", data=data)
    assert result.verification.engine_executed
    photos = np.load(data)["images"]
    with trtsmith.load("m.engine") as engine:
        for batch in (1, 2, 4, 8, 16, 32):
            images = photos[batch : 2 * batch]
            output, expected = (
                engine(images)["output"],
                models.reference(source, images=images)["output"],
            )
            print(f"resnet18 at batch {batch}: error {models.error(output, expected):.1e}")
            assert models.error(output, expected) < 1e-2
            np.testing.assert_array_equal(output.argmax(1), expected.argmax(1))


def test_minilm_is_right_as_batch_and_length_change_between_calls(folder):
    source, data = trained.prepare("minilm", folder)
    trtsmith.build(source, "m.engine", shapes=trained.SHAPES["minilm"], data=data)
    with trtsmith.load("m.engine", cuda_graphs=4) as engine:
        for rows, length in [(3, 9), (32, 20), (1, 4), (3, 9), (7, 17), (2, 11), (3, 9)] * 3:
            inputs = {name: array[:rows, :length] for name, array in np.load(data).items()}
            for name, expected in models.reference(source, **inputs).items():
                assert models.error(engine(inputs)[name], expected) < 1e-2
