import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lowering import assert_close, assert_same, evaluate, ints, lowered, one_node, run
from models import proto, random

KINDS = st.sampled_from(["add", "mul", "max", "min"])
TYPES = st.sampled_from(["float32", "int32"])


def numbers(*shape, dtype="float32", seed=0):
    return random(*shape, seed=seed, scale=1.5).astype(dtype)


def places(sizes, *shape):
    return np.random.default_rng(0).integers(np.negative(sizes), sizes, shape)


@settings(max_examples=20)
@given(KINDS, TYPES, st.integers(1, 3), st.sampled_from([(), (2,), (3, 9), (0,)]), st.booleans())
def test_slices(kind, dtype, depth, count, dynamic):
    shape = (4, 3, 2)
    inputs = {
        "data": numbers(*shape, dtype=dtype),
        "indices": places(shape[:depth], *count, depth),
        "updates": np.asarray(numbers(1, *count, *shape[depth:], dtype=dtype, seed=1)[0]),
    }
    model, feeds = one_node("ScatterND", inputs, outputs=[dtype], dynamic=dynamic, reduction=kind)
    model.graph.input[1].type.tensor_type.shape.dim[-1].dim_value = depth
    assert_same(model, feeds)


@settings(max_examples=20)
@given(KINDS, TYPES, st.integers(-3, 2), ints(3, 1, 3), st.sampled_from([2, 9]), st.booleans())
def test_elements(kind, dtype, axis, shape, count, dynamic):
    data, shape[axis] = numbers(4, 3, 5, dtype=dtype), count
    inputs = {
        "data": data,
        "indices": places(data.shape[axis], *shape),
        "updates": numbers(*shape, dtype=dtype, seed=1),
    }
    options = {"outputs": [dtype], "dynamic": dynamic, "axis": axis, "reduction": kind}
    assert_same(*one_node("ScatterElements", inputs, **options))


@pytest.mark.parametrize("kind", ["add", "max"])
@pytest.mark.parametrize("edges", [3, 40])
def test_indices_that_are_one_line_are_compared_once(kind, edges):
    model = proto(
        f"""(float[7,6] data, int64[{edges},1] line, float[{edges},6] updates) => (float[7,6] y) {{
            shape = Shape(updates)  indices = Expand(line, shape)
            y = ScatterElements<reduction="{kind}">(data, indices, updates)
        }}""",
        18,
    )
    feeds = {"data": numbers(7, 6), "line": places(7, edges, 1), "updates": numbers(edges, 6)}
    graph = lowered(model, "ScatterElements")
    assert_close(run(graph, feeds), run(model, feeds), 1e-5)
    assert any(node.op_type == "MatMul" for node in graph.graph.node) == (kind == "add")


def test_an_infinity_or_nan_reaches_only_its_own_target():
    updates = np.float32([[np.inf], [-np.inf], [np.nan], [np.inf], [-np.inf], [1], [2]])
    inputs = {"data": numbers(6, 1), "at": np.array([[0], [1], [2], [3], [3], [4], [0]])}
    assert_same(
        *one_node("ScatterND", inputs | {"updates": updates}, dynamic=False, reduction="add")
    )


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="the mean came with opset 29")
@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("op", ["ScatterND", "ScatterElements"])
def test_mean(op, dtype):
    inputs = {
        "data": numbers(4, 3, dtype=dtype),
        "indices": places(4, 9, 1 if op == "ScatterND" else 3),
        "updates": numbers(9, 3, dtype=dtype, seed=1),
    }
    model, feeds = one_node(op, inputs, outputs=[dtype], opset=29, dynamic=False, reduction="mean")
    assert_same(model, feeds, oracle=evaluate)
