"""Splitting and ordering, which every runner shares."""

import json
from pathlib import Path

import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtsmith
from trtsmith.core.shapes import Range, admits
from trtsmith.runtime import batching


@given(
    st.integers(1, 40),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 5)), min_size=1, max_size=3),
)
def test_pieces_fit_the_ranges_and_join_to_the_whole(total, spans):
    profiles = [{"x": (Range(low, low, low + more), Range.fixed(2))} for low, more in spans]
    x = np.arange(2 * total).reshape(total, 2)
    pieces = list(batching.split({"x": x}, profiles, independent=True))
    for piece in pieces:
        assert any(admits(profile, {"x": piece.inputs["x"].shape}) for profile in profiles)
    assert [piece.last for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    np.testing.assert_array_equal(
        np.concatenate([p.inputs["x"][: p.rows or None] for p in pieces]), x
    )


def test_a_batch_is_split_only_if_its_samples_are_independent():
    x = models.random(6, 16)
    with trtsmith.load(models.mlp(batch=4)) as model:
        with pytest.raises(trtsmith.InputError, match="not known to be independent"):
            next(model.map([x]))
        (whole,) = model.map([x], independent=True)
        assert [len(part["y"]) for part in model.map(x, independent=True)] == [4, 2]
    assert models.error(whole["y"], models.reference(models.mlp("n.onnx"), x=x)["y"]) < 1e-6


@pytest.mark.parametrize(
    ("body", "independent"),
    [
        ("y = Softmax<axis=1>(x)", True),
        ("y = Softmax<axis=0>(x)", False),
        ("y = CumSum(x, zero)", False),
        ("s = Size(x)  n = Cast<to=1>(s)  y = Div(x, n)", False),
    ],
)
def test_a_build_finds_out_whether_samples_are_independent(body, independent):
    source = models.save(f"(float[N,4] x) => (float[N,4] y) {{ {body} }}", zero=0)
    trtsmith.build(
        source, "m.engine", batch="1:2:4", precision="fp32", targets=["sm86"], exact_budget=0
    )
    assert json.loads(Path("m.engine.json").read_text())["independent_samples"] is independent


def test_samples_that_mix_only_at_large_values_are_not_called_independent():
    text = "(float[N,4] x) => (float[N,4] y) { m = ReduceMax(x)  c = Max(m, ten)  y = Div(x, c) }"
    trtsmith.build(models.save(text, ten=10.0), "m.engine", batch="1:2:4", targets=["sm86"])
    assert json.loads(Path("m.engine.json").read_text())["independent_samples"] is False
