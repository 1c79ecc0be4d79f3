"""The defaults that an ONNX file stores for its optional inputs."""

from pathlib import Path

import models
import numpy as np
import onnx
import pytest

import trtsmith

STORED = (Path(__file__).parents[1] / "fixtures/optional-inputs-1.json").read_text()


def saved(metadata):
    model = models.proto(
        "(int64[N,T] ids, int64[N,T] mask, int64[N,P] past) => (int64[N,A] present) {"
        "  new = Mul(ids, mask)  present = Concat<axis=1>(past, new) }"
    )
    model.metadata_props.add(key="trtsmith.optional_inputs", value=metadata)
    onnx.save(model, "m.onnx")
    return "m.onnx"


def test_version_1_opens_and_a_later_one_is_refused():
    assert trtsmith.load(saved(STORED))(np.array([[4, 5]]))["present"].tolist() == [[4, 5]]
    with pytest.raises(trtsmith.InputError, match="Upgrade trtsmith"):
        trtsmith.load(saved(STORED.replace('"format_version":1', '"format_version":2')))
