"""The rule that computes at build time what is the same for each sample."""

import models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random

from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.typing import in_precision
from trtsmith.passes.rewrites import apply_rewrites
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

STARTS = (
    "sizes = Concat<axis=0>(n, ones)  t0 = Expand(table, sizes)",
    "sizes = Shape(x)  t0 = Expand(table, sizes)",
    "sizes = Shape(x)  t0 = ConstantOfShape<value=float[1] {0.5}>(sizes)",
)
ALIKE = (
    "{1} = Sigmoid({0})",
    "{1} = Mul({0}, {0})",
    "{1} = CumSum({0}, two)",
    "{1} = Transpose<perm=[0,2,1]>({0})",
    "{1} = Gather<axis=1>({0}, order)",
    "{1}b = Less({0}, table)  {1} = Where({1}b, {0}, table)",
    "{1}c = Concat<axis=1>({0}, {0})  {1} = Slice({1}c, first, fifth, first)",
)
BY_PLACE = (
    "{1} = CumSum({0}, zero)",
    "{1}r = Range(zero, count, one)  {1}u = Unsqueeze({1}r, inner)  {1}f = Cast<to=1>({1}u)  {1} = Add({0}, {1}f)",
    "{1}f = Cast<to=1>(count)  {1} = Mul({0}, {1}f)",
    "{1}s = Slice({0}, start, fifth)  {1}m = ReduceSum({1}s, start)  {1} = Add({0}, {1}m)",
    "{1}c = Concat<axis=0>({0}, {0})  {1}m = ReduceSum({1}c, start)  {1} = Add({0}, {1}m)",
)
NUMBERS = dict(zero=0, one=1, two=2, start=[0], first=[1], fifth=[5], ones=[1, 1], inner=[1, 2])


def rewritten(text, precision="fp32", **numbers):
    """Return the result's operators, once it has given the same answers at several batch sizes."""
    model = in_precision(precision, tidy(models.graph(text, **NUMBERS, **numbers)))
    result, changed = apply_rewrites(model, {"sample-constants": None})
    assert apply_rewrites(model, changed)[1] == changed
    for batch in 1, 2, 7:
        x = random(batch, 4, 4)
        before, after = (OnnxRunner(each, literal=True)(x)["y"] for each in (model, result))
        np.testing.assert_allclose(after, before, *[{"fp32": 1e-5, "fp16": 4e-3}[precision]] * 2)
    return {node.op_type for node in result.graph}


def chain(start, steps, precision="fp32"):
    body = " ".join(step.format(f"t{n}", f"t{n + 1}") for n, step in enumerate(steps))
    text = f"""(float[N,4,4] x) => (float[N,4,4] y) {{
        n = Shape<end=1>(x)  count = Squeeze(n)  {start}  {body}  y = Sub(x, t{len(steps)})
    }}"""
    return rewritten(text, precision, table=random(4, 4, scale=0.5), order=[2, 0, 3, 1])


@settings(max_examples=25)
@given(
    st.sampled_from(STARTS),
    st.lists(st.sampled_from(ALIKE), min_size=1, max_size=4),
    st.sampled_from(["fp32", "fp16"]),
)
def test_only_a_broadcast_is_left(start, steps, precision):
    of_sizes = {"Shape", "Slice", "Concat"}
    assert chain(start, steps, precision) - of_sizes - {"Cast"} == {"Expand", "Sub"}


@settings(max_examples=25)
@given(st.sampled_from(STARTS), st.lists(st.sampled_from(ALIKE + BY_PLACE), max_size=4))
def test_what_depends_on_the_batch_or_a_place_in_it_still_does(start, steps):
    assert "Sub" in chain(start, steps)


@pytest.mark.parametrize(("source", "is_left"), [("rows", False), ("own", True)])
def test_a_lookup_by_sample_is_stored_if_the_samples_are_equal(source, is_left):
    text = f"""(float[N,4,4] x) => (float[N,4,4] y) {{
        n = Shape<end=1>(x)  count = Squeeze(n)  sizes = Concat<axis=0>(n, first)
        rows = Expand(row, sizes)  own = Gather<axis=1>(x, zero)
        r = Range(zero, count, one)  each = Unsqueeze(r, axes)  both = Max(each, places)  s = Shape(both)
        which = Expand(each, s)  where = Expand(places, s)  pairs = Concat<axis=-1>(which, where)
        found = GatherND({source}, pairs)  y = Sub(x, found)
    }}"""
    places = np.int64([3, 1, 1, 0]).reshape(1, 1, 4, 1)
    left = rewritten(text, row=random(1, 4), axes=[1, 2, 3], places=places)
    assert ("GatherND" in left) == is_left
