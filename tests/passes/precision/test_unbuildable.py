"""Mixes of types on which TensorRT's builder fails. Every engine here is really built."""

import itertools
import json
from pathlib import Path

import models
import numpy as np
import pytest

import trtsmith
from trtsmith.compile.builder import Builder
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.records import Types
from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision import fitting
from trtsmith.passes.precision.attention import nan_guards, with_buildable_guards
from trtsmith.passes.precision.typing import Typing, at_opset_for
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

ATTENTION = """(float[1,2,32,64] q, float[1,2,64,32] k, float[1,2,32,64] v)
    => (float[1,2,32,64] y) <float zero = {0}> {
    scores = MatMul(q, k)  p = Softmax<axis=-1>(scores)
    nan = IsNaN(p)  safe = Where(nan, zero, p)  y = MatMul(safe, v) }"""
DATA = {
    "q": models.random(1, 2, 32, 64, scale=0.1),
    "k": models.random(1, 2, 64, 32, seed=1),
    "v": models.random(1, 2, 32, 64, seed=2),
}
GUARDED = ["p_node", "nan_node", "safe_node"]


def build(**options):
    result = trtsmith.build(models.save(ATTENTION), "m.engine", data=DATA, **options)
    return {kept.node: kept.reason for kept in result.mix.kept_wide}, result


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_every_mix_of_an_attention_builds_and_keeps_its_values(precision):
    model = at_opset_for(precision, tidy(models.graph(ATTENTION)))
    names, changed = [node.name for node in model.graph], []
    with Builder(BuilderSettings(), None) as builder:
        for chosen in itertools.product((False, True), repeat=len(names)):
            wide = dict.fromkeys(itertools.compress(names, chosen), "")
            mended = with_buildable_guards(wide, nan_guards(model), ())
            graphs = [Typing(types=Types(precision, each))(model).model for each in (wide, mended)]
            builder.build(graphs[1], ())
            if mended != wide:
                changed.append(list(mended))
                before, after = (OnnxRunner(graph, literal=True)(DATA)["y"] for graph in graphs)
                np.testing.assert_array_equal(after, before)
    assert ["p_node"] in changed


def test_a_guard_that_the_search_widened_is_narrow_in_the_stored_recipe(monkeypatch):
    monkeypatch.setattr(fitting, "guarded", lambda *_: dict.fromkeys(GUARDED, "a reason"))
    kept, result = build()
    stored = json.loads(Path("m.engine.json").read_text())["recipe"]
    assert list(kept) == list(stored["wide"]) == ["p_node"]
    assert not any("choice of types" in note for note in result.notes)


def test_a_pinned_guard_stays_wide_and_takes_the_product_with_it():
    kept, _ = build(keep_wide=GUARDED)
    assert list(kept) == [*GUARDED, "y_node"]
    assert "NaN guard is pinned" in kept["y_node"]


def test_a_guard_whose_result_is_an_output_is_left_wide():
    text = ATTENTION.replace("64] y)", "64] y, float[1,2,32,32] safe)")
    result = trtsmith.build(models.save(text), "m.engine", data=DATA, keep_wide=GUARDED)
    assert [kept.node for kept in result.mix.kept_wide] == GUARDED


def test_a_mix_that_no_rule_knows_gives_way_to_one_nearby(monkeypatch):
    monkeypatch.setattr(fitting, "nan_guards", lambda model: [])
    kept, result = build(keep_wide=GUARDED)
    (added,) = kept.keys() - GUARDED
    assert "builder failed" in kept[added]
    assert result.verification.passed and result.mix.narrow_share > 0.4
    assert any("1 more node" in note and "is_softmax" in note for note in result.notes)


def test_without_a_mix_that_builds_the_error_names_the_choice_of_types(monkeypatch):
    monkeypatch.setattr(fitting, "nan_guards", lambda model: [])
    with pytest.raises(trtsmith.BuildError, match=r"(?s)is_softmax.*trtsmith chose.*sion fp32"):
        build(keep_wide=GUARDED, search_seconds=1e-3)
