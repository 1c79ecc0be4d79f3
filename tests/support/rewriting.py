"""Applies one rewrite to a small graph, and checks that its function is as it was."""

import models
import numpy as np
import onnx
import onnx_ir as ir
from hypothesis import strategies as st

from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.typing import in_precision
from trtsmith.passes.rewrites import apply_rewrites
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

PRECISIONS = st.sampled_from([("fp32", 1e-5), ("fp16", 5e-3), ("bf16", 4e-2)])


def rewritten(rule, text, inputs, precision, **weights):
    """Check the rule's result against the graph in FP32, and return it."""
    model, (precision, tolerance) = tidy(models.graph(text, **weights)), precision
    typed = model if precision == "fp32" else in_precision(precision, model)
    result, changed = apply_rewrites(typed, {rule: None})
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    before, after = (OnnxRunner(each, literal=True)(inputs) for each in (model, result))
    for name, expected in before.items():
        assert after[name].shape == expected.shape
        assert np.linalg.norm(after[name] - expected) <= tolerance * np.linalg.norm(expected)
    again = apply_rewrites(typed, changed)[0]
    assert [each.name for each in again.graph] == [each.name for each in result.graph]
    return result


def count(model, operator):
    return sum(node.op_type == operator for node in model.graph)


def rewritten_nodes(rule, body, x, batch="N", **weights):
    """Apply the rule to a graph from `x` to `y`, check the result, and say what it changed."""
    sizes = ",".join(map(str, x.shape[1:]))
    axes = ",".join("ABCDE"[: x.ndim])
    model = tidy(
        models.graph(f"(float[{batch},{sizes}] x) => (float[{axes}] y) {{ {body} }}", **weights)
    )
    result, changed = apply_rewrites(model, {rule: None})
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    runners = [OnnxRunner(each, literal=True) for each in (model, result)]
    # FP32 resolves a thousand to 6e-5, and so that much of the spread is lost in either graph.
    for inputs, tolerance in ((x, 2e-5), (1000 + x, 1e-3)):
        before, after = (runner(inputs)["y"] for runner in runners)
        assert after.shape == before.shape
        np.testing.assert_allclose(after, before, atol=tolerance * np.abs(before).max())
    return changed.get(rule, [])


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)
