"""Whole networks as ONNX Runtime's own tools write them, built at default options."""

import types

import models
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from lowering import evaluate
from models import random
from onnxruntime import quantization

import trtsmith
from trtsmith.runtime.onnxruntime.unsigned_weights import with_unsigned_weights


def quantised_cnn(form, activations):
    batches = iter([{"x": random(8, 3, 16, 16)}, None])
    quantization.quantize_static(
        models.residual_cnn(), "q.onnx", types.SimpleNamespace(get_next=lambda: next(batches)),
        quantization.QuantFormat[form], per_channel=True, reduce_range=True,
        activation_type=quantization.QuantType[activations],
    )  # fmt: skip
    return "q.onnx"


@pytest.mark.parametrize(("form", "activations"), [("QOperator", "QUInt8"), ("QDQ", "QInt8")])
def test_a_statically_quantised_cnn(form, activations):
    x = random(4, 3, 16, 16, seed=1)
    result = trtsmith.build(quantised_cnn(form, activations), "m.engine", data=x, batch=4, exact_budget=0, save_onnx="given.onnx")  # fmt: skip
    assert result.mix.narrow_share > 0.5
    assert any("its last digits moves 'y'" in note for note in result.verification.notes)
    expected = models.reference("q.onnx", x=x)["y"]
    assert models.error(trtsmith.load("given.onnx")(x)["y"], expected) < 0.02


def quantised_mlp():
    """Its integer sums pass FP16's largest number, and its scales lie below the smallest."""
    models.mlp(w1=np.abs(random(16, 32, scale=0.01)))
    quantization.quantize_dynamic("model.onnx", "q.onnx")
    return "q.onnx", np.abs(random(4, 16, scale=0.01))


def test_fp16_leaves_the_integer_arithmetic_whole():
    source, x = quantised_mlp()
    result = trtsmith.build(source, "m.engine", data=x, batch=4, exact_budget=0)
    assert result.mix.narrow_share > 0.5
    assert all("rounding:" not in each.reason and "flow" not in each.reason for each in result.mix.kept_wide)  # fmt: skip


def test_a_given_tolerance_is_not_widened_for_the_sources_rounding():
    source, x = quantised_mlp()
    assert trtsmith.verify(source, source, data=x, batch=4).candidates[0].verification.notes
    found = trtsmith.verify(source, "model.onnx", data=x, batch=4, tolerance=1e-5, locate=False)
    (output,) = found.candidates[0].verification.by_output()
    assert not found.passed and output.tolerance == 1e-5


def test_a_wrong_graph_misses_in_spite_of_the_sources_rounding():
    source, x = quantised_mlp()
    wrong = models.mlp(
        "wrong.onnx", w1=np.abs(random(16, 32, scale=0.01)), b1=random(32, seed=2, scale=0.11)
    )
    assert not trtsmith.verify(source, wrong, data=x, batch=4, locate=False).passed


def test_the_reference_gets_weights_on_which_no_cpu_saturates():
    source, x = quantised_mlp()
    moved = with_unsigned_weights(ir.load(source))
    products = [node for node in moved.graph if node.op_type == "MatMulInteger"]
    assert [node.inputs[1].dtype for node in products] == [ir.DataType.UINT8] * 2
    ir.save(moved, "moved.onnx")
    (expected,) = evaluate(onnx.load(source), {"x": x})
    assert models.error(trtsmith.load("moved.onnx")(x)["y"], expected) < 1e-5


def test_an_optimised_graph_of_an_old_opset():
    """The optimiser writes LayerNormalization into an opset that does not have it."""
    models.save(
        """(float[N,16] x) => (float[N,16] y) {
            mean = ReduceMean<axes=[-1]>(x)  d = Sub(x, mean)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)
            e = Add(v, tiny)  r = Sqrt(e)  n = Div(d, r)  s = Mul(n, g)  a = Add(s, g)
            m = Gemm(a, w, g)  y = Relu(m) }""",
        opset=11, two=2.0, tiny=1e-5, g=random(16), w=random(16, 16),
    )  # fmt: skip
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "o.onnx"
    onnxruntime.InferenceSession("model.onnx", options)
    assert [n.op_type for n in onnx.load("o.onnx").graph.node] == [
        "LayerNormalization",
        "FusedGemm",
    ]
    assert trtsmith.build("o.onnx", "m.engine", batch=4, exact_budget=0).mix.narrow_share > 0.9


def test_a_graph_that_leaves_out_the_sources_rounding_is_refused():
    text = "(float[N,64] x) => (float[N,64] y) { q = QuantizeLinear(x, step, zero)  y = DequantizeLinear(q, step, zero) }"
    source = models.save(text, step=2.0, zero=np.int8(0))
    unrounded = models.save("(float[N,64] x) => (float[N,64] y) { y = Identity(x) }", "other.onnx")
    found = trtsmith.verify(source, unrounded, batch=4, locate=False).candidates[0].verification
    assert not found.passed and found.by_output()[0].tolerance <= 0.25
