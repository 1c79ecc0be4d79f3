"""Each rule leaves the function of the graph as it was."""

import models
import numpy as np
import onnx
import onnx_ir as ir
from hypothesis import given
from hypothesis import strategies as st
from models import random

from trtsmith.graph.rewrites import apply_rewrites
from trtsmith.graph.tidy import tidy
from trtsmith.runtime.onnx_runner import OnnxRunner


def rewritten_nodes(rule, body, x, **weights):
    """Apply the rule to a graph from `x` to `y`, check the result, and say what it changed."""
    sizes = ",".join(map(str, x.shape[1:]))
    model = tidy(
        models.graph(f"(float[N,{sizes}] x) => (float[A,B,C,D] y) {{ {body} }}", **weights)
    )
    result, changed = apply_rewrites(model, [rule])
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    before, after = (OnnxRunner(each, literal=True)(x)["y"] for each in (model, result))
    assert after.shape == before.shape
    np.testing.assert_allclose(after, before, atol=2e-5 * np.abs(before).max())
    return changed.get(rule, [])


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@given(
    st.integers(1, 6),
    st.integers(2, 4),
    pairs(2, 7),
    pairs(0, 3),
    pairs(0, 3),
    pairs(4, 6),
    st.booleans(),
)
def test_space_to_depth(channels, stride, kernel, before, after, blocks, bias):
    rewritten_nodes(
        "space-to-depth",
        f"y = Conv<strides={[stride] * 2}, pads={before + after}>(x, w{', b' * bias})",
        random(2, channels, *(stride * count for count in blocks)),
        w=random(5, channels, *kernel),
        b=random(5),
    )


def test_space_to_depth_takes_stems_and_nothing_else():
    def applies(channels, size, attributes=""):
        body = f"y = Conv<strides=[2,2], pads=[3,3,3,3]{attributes}>(x, w)"
        x, w = random(1, channels, size, size), random(8, channels, 7, 7)
        return rewritten_nodes("space-to-depth", body, x, w=w) == ["y_node"]

    assert applies(3, 16)
    assert not (applies(16, 16) or applies(3, 15) or applies(3, 16, ", dilations=[2,2]"))
