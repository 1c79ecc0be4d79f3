"""Nodes that TensorRT's parser takes only in FP32."""

import models
import numpy as np
import pytest
from models import random

import trtsmith
from trtsmith.passes.precision import guards


def recurrent(operator, gates):
    text = f"""(float[5,2,3] x, int32[2] lengths) => (float[5,1,2,8] y) {{
        a = Tanh(x)  r = {operator}<hidden_size=8>(a, w, u, , lengths)
        n = MeanVarianceNormalization<axes=[0,2,3]>(r)  y = MatMul(n, v) }}"""
    w, u = (random(1, 8 * gates, size, scale=0.3) for size in (3, 8))
    return models.save(text, w=w, u=u, v=random(8, 8))


DATA = {"x": random(5, 2, 3), "lengths": np.int32([3, 5])}


def rejected(result):
    return {kept.node for kept in result.mix.kept_wide if "parser rejects" in kept.reason}


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_an_export_keeps_the_known_ones_wide(operator, gates):
    result = trtsmith.export(recurrent(operator, gates), "m.onnx", precision="fp16", data=DATA)
    assert rejected(result) == {"r_node", "n_node"}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_build_finds_those_that_no_guard_knows(monkeypatch, precision):
    monkeypatch.setattr(guards, "_fails_to_parse", lambda node, dtype: False)
    result = trtsmith.build(recurrent("LSTM", 4), "m.engine", precision=precision, data=DATA)
    assert rejected(result) == {kept.node for kept in result.mix.kept_wide} == {"r_node", "n_node"}


def test_a_recurrent_node_in_fp32_builds_behind_an_fp16_input():
    text = """(float16[2,5,3] x) => (float16[5,1,2,8] y) {
        t = Transpose<perm=[1,0,2]>(x)  y = GRU<hidden_size=8>(t, w, u) }"""
    w, u = (random(1, 24, size, scale=0.3).astype(np.float16) for size in (3, 8))
    result = trtsmith.build(models.save(text, w=w, u=u), "m.engine", precision="fp32")
    assert result.verification.passed
