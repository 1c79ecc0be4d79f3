"""Large weights reach ONNX Runtime from memory."""

import numpy as np
import onnx_ir as ir
import pytest
from models import error, random, save

from trtsmith.graph.io import read_model, write_model
from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.cast import narrow
from trtsmith.runtime.onnxruntime import lent_weights, sessions
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

WEIGHT, BIAS, X = random(256, 256), random(256, seed=1), random(2, 256, seed=2)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(lent_weights, "LEAST_MODEL_BYTES", 0)
    text = "(float[N,256] x) => (float[N,256] y) { p = MatMul(x, w)  y = Add(p, b) }"
    return tidy(read_model(save(text, w=WEIGHT, b=BIAS)))


@pytest.mark.parametrize("form", ["in memory", "on disk", "narrow"])
def test_a_graph_runs_on_lent_weights_and_keeps_its_own(model, form, monkeypatch, tmp_path):
    if form == "on disk":
        write_model(model, tmp_path / "apart.onnx", inline_limit=0)
        model = read_model(tmp_path / "apart.onnx")
    elif form == "narrow":
        model = narrow(model, ir.DataType.FLOAT16)
    monkeypatch.delattr(sessions, "_load")
    for _ in range(2):
        assert error(OnnxRunner(model, literal=True)({"x": X})["y"], X @ WEIGHT + BIAS) < 2e-3


def test_narrow_graphs_share_their_converted_weights(model):
    converted = {}
    first, second = (
        max((v.const_value.numpy() for v in graph.graph.initializers.values()), key=np.size)
        for graph in (narrow(model, ir.DataType.FLOAT16, converted=converted) for _ in range(2))
    )
    assert np.shares_memory(first, second)
    assert np.array_equal(first, WEIGHT.astype(np.float16))
