"""Sequences and optional values become tensors, and the graph gives what ONNX Runtime gave."""

import lowering
import models
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import random

import trtsmith
from trtsmith.graph.describe import is_collection
from trtsmith.graph.tidy import tidy
from trtsmith.passes.repairs import repaired


def assert_repaired(model, **feeds):
    graph, _ = repaired(tidy(ir.from_proto(model)), ())
    assert not any(is_collection(v) for node in graph.graph.all_nodes() for v in node.outputs)
    outputs = lowering.run(ir.to_proto(graph), feeds)
    lowering.assert_close(outputs, lowering.run(model, feeds), 1e-6)


@given(
    st.sampled_from(["", "size", "sizes", "given"]),
    st.integers(-3, 2),
    st.booleans(),
    st.booleans(),
    st.integers(-2, 1),
    st.sampled_from([11, 13, 18]),
)
def test_a_split_is_read_counted_and_joined(split, axis, keep, dynamic, position, opset):
    text = f"""(float[{"A,B,C" if dynamic else "5,5,5"}] x, int64 given, int64 place)
        => (float[] y, int64 n, float[] z) {{
        s = SplitToSequence<axis={axis}, keepdims={int(keep or bool(split))}>(x{split and ", "}{split})
        y = SequenceAt(s, {"position" if split in ("size", "sizes") else "place"})
        n = SequenceLength(s)
        z = ConcatFromSequence<axis={axis if split else position}, new_axis={int(not split and dynamic)}>(s) }}"""
    model = models.proto(text, opset, size=2, sizes=[1, 4], position=position)
    assert_repaired(model, x=random(5, 5, 5), given=np.array(3), place=np.array(position))


@given(
    st.lists(st.tuples(st.booleans(), st.none() | st.integers(-2, 1)), max_size=3), st.booleans()
)
def test_insertions_and_erasures(steps, from_split):
    first = "SplitToSequence(x)" if from_split else "SequenceConstruct(x, row, x, row, x)"
    lines, weights = [f"s0 = {first}"], {"row": random(1, 2, seed=9)}
    for i, (inserts, position) in enumerate(steps):
        weights |= {f"p{i}": position or 0, f"e{i}": random(i + 1, 2, seed=i)}
        operands = [f"s{i}", *[f"e{i}"] * inserts, *[f"p{i}"] * (position is not None)]
        lines.append(
            f"s{i + 1} = Sequence{'Insert' if inserts else 'Erase'}({', '.join(operands)})"
        )
    text = f"(float[5,2] x) => (float[] y) {{ {' '.join(lines)} y = ConcatFromSequence<axis=0>(s{len(steps)}) }}"
    assert_repaired(models.proto(text, **weights), x=random(5, 2))


def collecting(start="SequenceEmpty()", twice=False, axis=1, new_axis=1):
    """Goes through the rows of x, as an exported `for` over `unbind` does."""
    text = f"""(float[T,N,4] x) => (float[] y, float[N,4] last) {{
        rows = SplitToSequence<keepdims=0>(x)  n = SequenceLength(rows)  h = SequenceAt(rows, zero)
        first = {start}
        state, all, same = Loop(n, yes, h, first, rows) <body = b(int64 i, bool go, float[] h0, seq(float[]) s0, seq(float[]) r0)
            => (bool more, float[] h1, seq(float[]) s2, seq(float[]) r1) {{
            more = Identity(go)  r1 = Identity(r0)  row = SequenceAt(r0, i)
            m = MatMul(h0, w)  a = Add(m, row)  h1 = Tanh(a)
            s1 = SequenceInsert(s0, h1)  s2 = {"SequenceInsert(s1, m)" if twice else "Identity(s1)"} }}>
        y = ConcatFromSequence<axis={axis}, new_axis={new_axis}>(all)  last = SequenceAt(all, end) }}"""
    return models.proto(text, zero=0, end=-1, yes=True, w=random(4, 4, scale=0.5))


@given(
    st.sampled_from(["SequenceEmpty()", "SequenceConstruct(h)", "Identity(rows)"]),
    st.booleans(),
    st.integers(-2, 1),
    st.integers(0, 1),
    st.integers(1, 3),
)
def test_what_a_loop_appends_becomes_a_scan_output(start, twice, axis, new_axis, steps):
    assert_repaired(collecting(start, twice, axis, new_axis), x=random(steps, 2, 4))


NESTED = """(float[T,3] x) => (float[] y) { none = SequenceEmpty()
    all = Loop(two, yes, none) <body = outer(int64 i, bool go, seq(float[]) s0) => (bool more, seq(float[]) s1) {
        more = Identity(go)
        s1 = Loop(three, yes, s0) <body = inner(int64 j, bool on, seq(float[]) t0) => (bool again, seq(float[]) t1) {
            again = Identity(on)  k = Sub(i, j)  f = Cast<to=1>(k)  e = Mul(x, f)  t1 = SequenceInsert(t0, e) }> }>
    y = ConcatFromSequence<axis=1>(all) }"""
MAPPED = """(float[T,3] x) => (float[] y, float[] z) { s = SplitToSequence(x{})
    p, q = SequenceMap(s, w, s) <body = b(float[A,3] a, float[3] g, float[A,3] c) => (float[A,3] u, float[A,3] v) {
        m = Mul(a, g)  u = Add(m, w)  v = Neg(c) }>
    y = ConcatFromSequence<axis=0>(p)  z = SequenceAt(q, one) }"""
BRANCHED = """(float[T,3] x) => (float[] y) { m = ReduceSum<keepdims=0>(x)  c = Less(m, nil)  n = Neg(x)
    s = If(c) <then_branch = t() => (seq(float[]) a) { a = SequenceConstruct(x, n) },
        else_branch = e() => (seq(float[]) b) { r = Relu(x)  b = SequenceConstruct(r, x) }>
    y = ConcatFromSequence<axis=1>(s) }"""
OPTIONAL = """(float[T,3] x) => (float[] y) { o = Optional(x)  has = OptionalHasElement(o)
    y = If(has) <then_branch = t() => (float[] a) { g = OptionalGetElement(o)  a = Neg(g) },
        else_branch = e() => (float[] b) { b = Relu(x) }> }"""
GRAPHS = {
    "nested": NESTED,
    "mapped in a loop": MAPPED.replace("{}", ""),
    "mapped one by one": MAPPED.replace("{}", ", sizes"),
    "branched": BRANCHED,
    "optional": OPTIONAL,
}


def example(name):
    weights = dict(one=1, two=2, three=3, yes=True, nil=0.0, sizes=[1, 3], w=random(3))
    return models.proto(GRAPHS[name], 18, **weights)


@pytest.mark.parametrize("name", GRAPHS)
def test_subgraphs(name):
    for sign in (1, -1):
        assert_repaired(example(name), x=sign * random(4, 3))


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["collecting", "nested", "mapped in a loop", "branched"])
def test_they_build(name, on_gpu):
    model = collecting() if name == "collecting" else example(name)
    shape = "2:3:5,1:2:3,4" if name == "collecting" else "2:4:6,3"
    result = lowering.assert_builds(model, shapes={"x": shape}, targets=["sm86"] * (not on_gpu))
    assert "sequences" in [repair.name for repair in result.repairs]
    assert result.verification.engine_executed or not on_gpu


def test_a_branch_on_the_sum_of_a_batch_ties_its_samples():
    onnx.save(example("branched"), "b.onnx")
    trtsmith.export("b.onnx", "m.onnx", shapes={"x": "2:4:6,3"})
    assert not trtsmith.load("m.onnx")._verified.independent_samples


def test_a_sequence_that_cannot_be_followed_is_named():
    text = """(float[2,3] x, int64 place) => (float[] y) { r = Relu(x)  s = SequenceConstruct(x)
        t = SequenceInsert(s, r, place)  y = ConcatFromSequence<axis=0>(t) }"""
    with pytest.raises(trtsmith.BuildError, match=r"(?s)SequenceInsert.*no sequences") as refusal:
        trtsmith.build(
            models.save(text), "m.engine", data={"x": random(2, 3), "place": np.array(0)}
        )
    assert "--cut-at s" not in str(refusal.value)
