"""What follows from sizes alone: which Ifs fold, and which shapes reach the others' branches."""

import itertools
import time

import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import random

import trtsmith
from trtsmith.core.shapes import admits, parse_profiles
from trtsmith.graph import formulas
from trtsmith.graph.branches import branch_shapes, settled_conditions
from trtsmith.graph.sizes import Sizes
from trtsmith.graph.tidy import tidy
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

NUMBERS = {f"n{n}": [n] for n in (0, 1, 2, 3, 17, 100_003)} | {"end": [2**63 - 1], "back": [-1]}


def choose(result, condition, then="Neg(x)", otherwise="Abs(x)"):
    return f"""{result} = If({condition}) <
        then_branch = a() => (float[] {result}1) {{ {result}1 = {then} }},
        else_branch = b() => (float[] {result}2) {{ {result}2 = {otherwise} }}>"""


def branching(test, choice=None):
    return f"""(float[H,W] x) => (float[H,W] y) {{
        s = Shape(x)  h = Gather(s, n0)  w = Gather(s, n1)  {test}  {choice or choose("y", "c")} }}"""


def prepared(text, axes, **weights):
    profiles = parse_profiles({"x": axes})
    return tidy(models.graph(text, 19, **NUMBERS | weights), profiles), profiles


@pytest.mark.parametrize(
    "step",
    [
        "Conv<strides=[2,3], pads=[1,0,2,1], dilations=[2,1]>(x, k)",
        'Conv<strides=[2,3], auto_pad="SAME_UPPER">(x, k)',
        "ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,0]>(x, k)",
        "MaxPool<kernel_shape=[2,3], strides=[2,3], pads=[1,0,1,2], ceil_mode=1>(x)",
        "AveragePool<kernel_shape=[3,2], strides=[2,2]>(x)",
        "Slice(x, n3, back, n2, n2)",
        "Slice(x, end, n1, back, back)",
        "Slice(x, w, end, n2)",
        "Pad(x, pads)",
        "Resize(x, , scales)",
        "Resize<axes=[2]>(x, , , w)",
        "Reshape(x, flat)",
        "Reshape(x, swapped)",
        "Flatten<axis=3>(x)",
        "Concat<axis=-1>(x, x)",
        "Tile(x, twice)",
        "Expand(n1, s)",
        "ConstantOfShape(swapped)",
    ],
)
def test_sizes_equal_those_of_a_real_run(step):
    text = f"""(float[1,2,H,W] x) => (int64[R] y) {{
        s = Shape(x)  h = Gather(s, n2)  w = Gather(s, n3)  swapped = Concat<axis=0>(w, n2, h)
        t = {step}  y = Shape(t) }}"""
    model, _ = prepared(
        text, "1,2,4:5:30,4:5:30", k=random(2, 2, 3, 2), pads=[0, 0, 1, -1, 0, 0, 2, 0],
        scales=[1, 1, 0.7, 1.5], flat=[0, 2, -1], twice=[1, 1, 2, 1],
    )  # fmt: skip
    sizes, runner = Sizes(model), OnnxRunner(model, literal=True)
    for shape in itertools.product([1], [2], (4, 5, 10, 29), (4, 6, 7, 30)):
        point = {axis: range(shape[i], shape[i] + 1) for (_, i), axis in sizes.axes.items()}
        terms = sizes.numbers(model.graph.outputs[0])
        for term, real in zip(terms, runner(random(*shape))["y"].tolist(), strict=True):
            assert formulas.search(formulas.unequal(term, real), point, 1).impossible


STEPS = formulas.add, formulas.subtract, formulas.multiply, formulas.smaller, formulas.larger
TREES = st.recursive(
    st.sampled_from(["h", "w", -3.0, 2.0, 7.0]),
    lambda inner: (
        st.tuples(st.sampled_from(STEPS), inner, inner)
        | st.tuples(st.just(formulas.divide_down), inner, st.sampled_from(["h", "w", -3.0, 2.0]))
    ),
    max_leaves=6,
)


@given(TREES, TREES)
def test_the_search_agrees_with_trying_every_size(left, right):
    def equal_at(h, w):
        def term(tree):
            if isinstance(tree, tuple):
                return tree[0](*map(term, tree[1:]))
            return {"h": h, "w": w}.get(tree, tree)

        return formulas.negation(formulas.unequal(term(left), term(right)))

    ranges = {formulas.Formula(): range(1, 12), formulas.Formula(): range(3, 20, 2)}
    found = formulas.search(equal_at(*ranges), ranges, 1 << 20)
    assert found.impossible != any(equal_at(*at) for at in itertools.product(*ranges.values()))
    assert found.impossible or equal_at(*(found.sizes.get(a, r[0]) for a, r in ranges.items()))


@pytest.mark.parametrize(
    ("test", "axes"),
    [
        ("m = Mod(w, n2)  c = Equal(m, n0)", "1,2:4:64"),
        ("c = Equal(w, n17)", "1:2:4096,2:4:4096"),
        ("c = Equal(w, n100003)", "1,2:4:2000000"),
        ("c = Greater(h, w)", "8:64:512,8:64:512"),
        ("t = Slice(x, h, end, n1)  n = Shape<start=1>(t)  c = Greater(n, n1)", "1:8:16,2:9:17"),
        ("p = ReduceProd(s)  m = Mod(p, n17)  c = Equal(m, n3)", "1:64:4096,1:64:4096"),
    ],
)
def test_an_if_that_goes_both_ways_is_kept_and_each_way_is_reached(test, axes):
    model, profiles = prepared(branching(test), axes)
    assert not settled_conditions(model, profiles)
    shapes, runner = branch_shapes(model, profiles), OnnxRunner(model, literal=True)
    assert len(shapes) <= 4 and all(admits(profiles[0], each) for each in shapes)
    assert {runner(np.ones(each["x"], np.float32))["y"].flat[0] for each in shapes} == {-1, 1}


def test_nested_branches_are_reached():
    inner = choose("i", "d", "Add(x, x)", "Sub(x, x)").partition("= ")[2]
    test = "c = Greater(h, n17)  d = Equal(w, h)"
    model, profiles = prepared(branching(test, choose("y", "c", inner)), "1:8:64,1:8:64")
    runner, shapes = OnnxRunner(model, literal=True), branch_shapes(model, profiles)
    assert {runner(np.ones(each["x"], np.float32))["y"].flat[0] for each in shapes} == {0, 1, 2}


def test_a_squeeze_after_many_layers_folds_quickly_over_a_wide_range():
    layers = " ".join(f"t{i + 1} = Conv<pads=[1,1,1,1]>(t{i}, k)" for i in range(200))
    text = f"""(float[N,1,H,W] x) => (float[] y) {{
        t0 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  {layers}
        p = AveragePool<kernel_shape=[4,4], strides=[4,4]>(t200)  s = Shape(p)
        h = Gather(s, n2)  c = Equal(h, n1)  w = Gather(s, n3)  d = Equal(w, n1)
        {choose("u", "c", "Squeeze(p, n2)", "Identity(p)")} {choose("y", "d", "Neg(u)", "Abs(u)")} }}"""
    model, profiles = prepared(text, "1:2:64,1,8:8:15,16:99:50000000", k=random(1, 1, 3, 3))
    start = time.process_time()
    settled = settled_conditions(model, profiles)
    assert time.process_time() - start < 3
    assert {node.name: outcome for node, outcome in settled.items()} == {
        "u_node": True,
        "y_node": False,
    }


def test_export_and_verify_check_a_branch_that_one_size_takes():
    text, shapes = branching("c = Equal(w, n17)"), {"x": "1,2:40:99"}
    result = trtsmith.export(models.save(text, **NUMBERS), "m.onnx", shapes=shapes)
    assert (1, 17) in [tuple(case.shapes["x"]) for case in result.verification.cases]
    plain = models.save("(float[H,W] x) => (float[H,W] y) { y = Abs(x) }", "plain.onnx")
    for pair in (("model.onnx", plain), (plain, "model.onnx")):
        assert not trtsmith.verify(*pair, shapes=shapes, locate=False).passed
