"""Sizes that depend on the data. A padded graph must give ONNX Runtime's values and shapes."""

import models
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lowering import assert_builds, assert_close, assert_executes, one_node, run
from models import random

import trtsmith
from trtsmith.core.shapes import Range
from trtsmith.errors import BuildError, ExecutionError, InputError
from trtsmith.graph.describe import constant
from trtsmith.graph.passes import Context
from trtsmith.graph.tidy import tidy
from trtsmith.passes.lowerings.applying import lower
from trtsmith.passes.lowerings.padding.makers import MAKERS
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

seeds = st.integers(0, 99)


def padded(model, **bounds):
    graph = tidy(ir.from_proto(model))
    names = {node.name for node in graph.graph.all_nodes() if node.op_type in MAKERS}
    edit = lower(graph, Context(names, (), bounds or {}))
    graph, done = edit.model, edit.changes
    assert done and not {n.op_type for n in graph.graph.all_nodes()} & (MAKERS.keys() - {"Range"})
    return graph


def assert_same(model, feeds, graph=None):
    outputs = OnnxRunner(graph or padded(model), literal=True)(feeds)
    assert_close(list(outputs.values()), run(model, feeds), 1e-5)


@st.composite
def selections(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    x = random(*shape, seed=draw(seeds))
    mask = x > draw(st.sampled_from([0, -9, 9]))
    kind = draw(st.sampled_from(["NonZero", "Compress", "Unique"]))
    if kind == "NonZero":
        dtype = draw(st.sampled_from([bool, np.float32, np.int64]))
        return one_node(kind, {"x": mask.astype(dtype)}, outputs=["int64"])
    if kind == "Unique":
        outputs = ["float", "int64", "int64", "int64"]
        return one_node(
            kind, {"x": np.round(x) + 0}, outputs=outputs, sorted=draw(st.integers(0, 1))
        )
    axis = draw(st.sampled_from([None, 0, -1]))
    return one_node(kind, {"x": x, "condition": mask.ravel()[: draw(st.integers(1, 6))]}, axis=axis)


@settings(max_examples=30)
@given(selections())
def test_a_selection_is_padded(case):
    assert_same(*case)


def suppression(boxes, scores, most, overlap, least, fixed=True, **attributes):
    limits = {"most": np.int64([most]), "overlap": np.float32([overlap])}
    limits["least"] = None if least is None else np.float32([least])
    inputs = {"boxes": np.float32(boxes), "scores": np.float32(scores), **limits}
    return one_node("NonMaxSuppression", inputs, limits if fixed else (), outputs=["int64"], **attributes)  # fmt: skip


@st.composite
def suppressions(draw):
    """Whole coordinates and coarse scores, so that there are ties, and empty and flipped boxes."""
    rng, batch, count = (
        np.random.default_rng(draw(seeds)),
        draw(st.integers(1, 2)),
        draw(st.integers(1, 30)),
    )
    scores = rng.integers(0, 9, (batch, draw(st.integers(1, 3)), count)) / 8
    return suppression(
        rng.integers(0, 9, (batch, count, 4)), scores, draw(st.sampled_from([3, 0, 2**63 - 1])),
        draw(st.sampled_from([0.3, 0, 0.5])), draw(st.sampled_from([None, 0.25, 2])),
        draw(st.booleans()), center_point_box=draw(st.integers(0, 1)),
    )  # fmt: skip


@settings(max_examples=25)
@given(suppressions())
def test_suppression_is_greedy(case):
    assert_same(*case)


def chain(count=400):
    """Each box overlaps only its neighbours, so every choice hangs on all the earlier ones."""
    left = np.arange(count) * 3
    boxes = np.stack([0 * left, left, 0 * left + 10, left + 10], -1)
    return suppression([boxes], [[np.linspace(1, 0.1, count)]], count, 0.5, None)


def test_a_long_chain_of_overlaps_keeps_every_other_box():
    model, feeds = chain()
    (kept,) = OnnxRunner(padded(model), literal=True)(feeds).values()
    assert kept[:, 2].tolist() == list(range(0, 400, 2))


# `a` and `b` are rows of `x` that two masks select, `v` is a column of `a`, and `n` its length.
FOLLOWERS = {
    "elementwise": (2, "e = Exp(a)  u = Unsqueeze(v, one)  y = Div(e, u)"),
    "two masks": (2, "f = Slice(b, zero, one, zero)  y = Add(a, f)"),
    "outer": (2, "t = Transpose(b)  y = MatMul(a, t)"),
    "inner": (2, "t = Transpose(a)  l = Exp(a)  y = MatMul(t, l)"),
    "concat": (2, "y = Concat<axis=0>(a, x, b, a)"),
    "columns": (2, "p, q = Split<axis=1, num_outputs=2>(a)  y = Concat<axis=1>(q, a, p)"),
    "head": (2, "y = Slice(a, zero, two, zero)"),
    "tail": (2, "y = Slice(a, back, far, zero)"),
    "reverse": (2, "y = Slice(a, last, before, zero, back)"),
    "by count": (2, "y = Slice(x, one, n, zero)"),
    "last row": (1, "y = Gather(a, minus)"),
    "flat": (1, "y = Reshape(a, last)"),
    "flat across": (1, "t = Transpose(a)  y = Reshape(t, last)"),
    "regroup": (3, "s = Concat<axis=0>(two, n, last)  y = Reshape(a, s)"),
    "flatten": (2, "u = Unsqueeze(a, zero)  y = Flatten<axis=2>(u)"),
    "top": (2, "k = Min(n, two)  s, i = TopK(v, k)  y = Gather(a, i)"),
    "sort": (1, "y, i = TopK<largest=0>(v, n)"),
    "best": (1, "i = ArgMin(v)  y = Gather(v, i)"),
    "sums": (2, "s = ReduceSum(a, zero)  m = ReduceMean(a, zero)  p = ReduceProd(a, zero)  h = ReduceMax(a, zero)  y = Sum(s, m, p, h)"),
    "softmax": (2, "s = Softmax<axis=0>(a)  y = CumSum<reverse=1>(s, first)"),
    "count": (1, "f = Cast<to=1>(n)  y = Mul(v, f)"),
    "filled": (2, "s = Concat<axis=0>(n, two)  c = ConstantOfShape(s)  e = Expand(half, s)  y = Add(c, e)"),
    "range": (1, "s = Squeeze(n)  r = Range(first, s, step)  f = Cast<to=1>(r)  y = Mul(f, v)"),
    "tile": (2, "r = Concat<axis=0>(two, two)  y = Tile(a, r)"),
    "pad": (2, "p = Concat<axis=0>(one, zero, two, one)  y = Pad(a, p, half)"),
    "again": (2, "m = Less(v, half)  y = Compress<axis=0>(a, m)"),
    "twice": (2, "m = Less(a, half)  i = NonZero(m)  y = Cast<to=1>(i)"),
    "scatter": (2, "e = Exp(a)  y = ScatterND(x, at, e)"),
    "scatter elements": (2, "s = Shape(a)  i = Expand(at, s)  e = Exp(a)  y = ScatterElements(x, i, e)"),
    "elements": (2, "i = ArgMax<axis=1>(a)  y = GatherElements<axis=1>(a, i)"),
    "convolve": (3, "t = Transpose(a)  u = Unsqueeze(t, zero)  e = Exp(u)  c = Conv<pads=[1,2], strides=[2]>(e, w)  y = ConvTranspose<pads=[1,0], strides=[3]>(c, w)"),
    "branch": (2, "c = Less(n, two)  y = If(c) <then_branch = t () => (float[?,4] p) { p = Neg(a) }, else_branch = e () => (float[?,4] q) { q = Concat<axis=0>(b, x) }>"),
}  # fmt: skip
NEED_A_ROW = {"last row", "best", "sums", "regroup", "convolve", "reverse"}


def selecting(rank, text):
    return models.proto(
        f"""(float[N,4] x) => (float[{",".join("?" * rank)}] y) {{
            lead = Gather<axis=1>(x, first)  high = Greater(lead, half)  low = Less(lead, half)
            found = NonZero(high)  at = Transpose(found)  a = GatherND(x, at)
            b = Compress<axis=0>(x, low)  v = Gather<axis=1>(a, step)  n = Shape(v)  {text} }}""",
        18, half=0.5, first=0, step=1, minus=-1, zero=[0], one=[1], two=[2], last=[-1], back=[-2],
        far=[2**63 - 1], before=[-(2**63)], w=random(4, 4, 3),
    )  # fmt: skip


def rows(chosen, others):
    x = random(chosen + others, 4, seed=chosen)
    x[:, 0] = np.random.default_rng(others).permutation(np.arange(len(x)) < chosen)
    return {"x": x}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_padding_stays_right_through(name):
    graph = padded(model := selecting(*FOLLOWERS[name]))
    for chosen, others in ((0, 3), (1, 1), (3, 4), (6, 1))[name in NEED_A_ROW :]:
        assert_same(model, rows(chosen, others), graph)


def test_a_node_without_a_rule_is_refused_by_name():
    text = "u = Unsqueeze(a, zero)  y = MaxPool<kernel_shape=[2]>(u)"
    onnx.save(selecting(3, text), "m.onnx")
    with pytest.raises(
        BuildError, match=r"'y_node' \(MaxPool\): It keeps a size .* across an axis"
    ):
        trtsmith.build("m.onnx", "m.engine", data=rows(3, 4), shapes={"x": (7, 4)})


MASKED = """(float[N,6] x) => (float[N,6] y) {
    mask = Greater(x, half)  found = NonZero(mask)  at = Transpose(found)  picked = GatherND(x, at)
    root = Sqrt(picked)  changed = Mul(root, half)  %s  y = ScatterND(x, at, updates) }"""


@pytest.mark.parametrize(
    ("step", "plain"), [("Reshape(changed, flat)", True), ("Softmax(changed)", False)]
)
def test_a_masked_update_becomes_a_where_if_its_elements_are_independent(step, plain):
    model = models.proto(MASKED % f"updates = {step}", half=0.5, flat=[-1])
    graph = padded(model)
    assert plain == ("ScatterND" not in {node.op_type for node in graph.graph})
    assert len(graph.graph.outputs) == 1
    assert_same(model, {"x": random(3, 6)}, graph)


def test_only_the_rows_that_are_read_are_searched_for():
    model, feeds = chain()
    model.graph.node[0].output[0] = "all"
    model.graph.node.append(onnx.helper.make_node("Slice", ["all", "start", "end"], ["y0"]))
    for name, index in (("start", 2), ("end", 7)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([index]), name))
    assert_same(model, feeds, graph := padded(model))
    fixed = tidy(graph, [{name: tuple(map(Range.fixed, x.shape)) for name, x in feeds.items()}])
    assert [constant(node.inputs[0]) for node in fixed.graph if node.op_type == "Loop"] == [7]


def durations():
    """As in speech synthesis, the model predicts how long its output is."""
    return models.proto(
        """(float[N] x) => (float[T] y) {
            size = Abs(x)  up = Ceil(size)  total = ReduceSum<keepdims=0>(up)  n = Cast<to=7>(total)
            steps = Range(first, n, step)  f = Cast<to=1>(steps)  y = Div(f, total) }""",
        first=0,
        step=1,
    )


def test_a_range_gets_a_bound_from_its_runs_and_passing_it_is_an_error():
    x = np.float32([20, 30, 0.5])
    result = assert_builds(durations(), {"x": x}, save_onnx="given.onnx")
    assert "padded to 128 entries" in result.repairs[0].description
    with trtsmith.load("given.onnx") as model:
        assert [spec.name for spec in model.outputs] == ["y"]
        assert model(np.float32([64, 64, 0]))["y"].shape == (128,)
        with pytest.raises(ExecutionError, match=r"'steps_node' gives 129 .* larger --bound"):
            model(np.float32([64, 64, 1]))


@pytest.mark.parametrize("node", ["found_node", "b_node"])
def test_a_bound_that_is_passed_is_an_error_also_for_an_output_of_fixed_size(node):
    model = selecting(2, "c = Concat<axis=0>(a, b)  y = ReduceSum(c, zero)")
    assert_same(model, rows(3, 3), graph := padded(model, **{node: 3}))
    with pytest.raises(ExecutionError, match=f"'{node}' gives 4 or more entries"):
        OnnxRunner(graph, literal=True)(rows(4, 4))


def test_a_bound_must_leave_room():
    with pytest.raises(InputError, match="--bound"):
        trtsmith.build("m.onnx", "m.engine", bound=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FOLLOWERS)
def test_a_padded_graph_executes(name):
    shapes = {"x": "7:7:9,4"} if len(name) % 2 else {"x": (7, 4)}
    assert_executes(selecting(*FOLLOWERS[name]), rows(3, 4), tolerance=1e-2, shapes=shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [selections, suppressions], ids=lambda kind: kind.__name__)
@settings(max_examples=5)
@given(st.data())
def test_a_padded_operator_executes(kind, data):
    model, feeds = data.draw(kind())
    assume(all(output.any() for output in run(model, feeds)))
    assert_executes(model, feeds)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_long_chain_of_overlaps_executes(precision):
    assert_executes(*chain(), precision=precision)
