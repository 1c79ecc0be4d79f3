"""Sums in FP32, in the one spelling that RTX both recognises and computes rightly."""

import re

import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import random

import trtsmith
from trtsmith.formats.records import Workaround
from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.typing import in_precision
from trtsmith.passes.workarounds import apply_workarounds
from trtsmith.runtime.onnxruntime.runner import OnnxRunner


@given(
    st.booleans(), st.booleans(), st.sampled_from([1.0, 0.5]), st.sampled_from([None, 1.0, -2.0])
)
def test_a_gemm_sums_as_a_matmul(turns_data, turns_weights, alpha, beta):
    settings = f"transA={turns_data:d}, transB={turns_weights:d}, alpha={alpha}, beta={beta or 1.0}"
    text = f"(float[6,6] x) => (float[6,6] y) {{ y = Gemm<{settings}>(x, w{', b' * bool(beta)}) }}"
    model, x = tidy(models.graph(text, w=random(6, 6, seed=1), b=random(6))), random(6, 6)
    sums = [Workaround("sum-in-fp32", ("y_node",), "")]
    result, applied = apply_workarounds(in_precision("fp16", model), sums)
    (product,) = (node for node in result.graph if node.op_type in ("Gemm", "MatMul"))
    assert product.op_type == "MatMul" and product.outputs[0].dtype.name == "FLOAT"
    assert list(applied) == sums
    before, after = (OnnxRunner(each, literal=True)(x)["y"] for each in (model, result))
    assert models.error(after, before) < 2e-3


def test_a_gemm_is_scaled_before_it_is_rounded():
    text = "(float[1,1024] x) => (float[1,2] y) { y = Gemm<alpha=0.0009765625>(x, w) }"
    typed = in_precision("fp16", tidy(models.graph(text, w=np.full((1024, 2), 10, np.float32))))
    result, _ = apply_workarounds(typed, [Workaround("sum-in-fp32", ("y_node",), "")])
    x = np.full((1, 1024), 10, np.float32)
    assert OnnxRunner(result, literal=True)(x)["y"].tolist() == [[100, 100]]


def classifier():
    text = """(float[N,64] x) => (float[N,2] y) {
        h = Gemm<transB=1>(x, w, b)  a = Relu(h)  y = Gemm<transB=1>(a, v, c)
    }"""
    weights = dict(w=random(64, 64, scale=0.1), b=random(64), v=random(2, 64, scale=0.1))
    return models.save(text, c=np.float32([3, -3]), **weights)


def test_no_kernel_of_a_classifier_ends_in_two_casts():
    options = dict(batch="1:4:8", fp32_sums=True, targets="sm89")
    plan = trtsmith.build(classifier(), "m.engine", **options).path
    products = re.findall(rb"name=__myl_(Fc\w*) ", plan.read_bytes())
    assert products and not any(each.endswith(b"CastCast") for each in products)


@pytest.mark.gpu
def test_a_classifier_with_such_sums_passes_as_it_is():
    result = trtsmith.build(classifier(), "m.engine", batch="1:4:8", fp32_sums=True)
    assert result.verification.engine_executed and result.mix.narrow_share == 1
    assert not any("wrongly" in note for note in result.notes)
