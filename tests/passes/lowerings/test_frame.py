"""What holds for every lowering: where it is made, and how it is checked, reported and recorded."""

import contextlib
import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from lowering import assert_builds, assert_executes, assert_same, lowered, one_node
from models import mlp, proto, random
from spoiling import with_rule

import trtsmith
from trtsmith.compile.builder import Builder
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.recipe import Recipe
from trtsmith.graph.tidy import tidy
from trtsmith.passes.lowerings import lowerings
from trtsmith.passes.precision.guards import guarded
from trtsmith.prepare.lowering import lower_blockers
from trtsmith.prepare.replay import as_built, recorded_graph, recorded_source

LOSS = {"x": random(3, 5), "labels": np.array([1, 4, 0])}


def test_a_definition_in_the_standard_serves_as_a_rule():
    assert_same(*one_node("SoftmaxCrossEntropyLoss", LOSS, reduction="sum"))


def test_a_form_is_lowered_further_and_reported_once_and_made_again(monkeypatch):
    given, build = [], Builder.building
    monkeypatch.setattr(
        Builder, "building", lambda s, g, *a, **k: given.append(g) or build(s, g, *a, **k)
    )
    result = assert_builds(*one_node("SoftmaxCrossEntropyLoss", LOSS, opset=13, reduction="none"))
    (repair,) = result.repairs
    assert repair.name == "lowering" and "SoftmaxCrossEntropyLoss in 'node'," in repair.description
    facts = trtsmith.inspect("lowered.onnx", shapes={"x": (3, 5), "labels": (3,)})
    assert facts.is_ready and facts.repairs == result.repairs
    manifest = Manifest.of(json.loads(Path("lowered.engine.json").read_text()))
    assert len(manifest.lowered) == 2
    with contextlib.ExitStack() as stack:
        again = as_built(
            recorded_graph(recorded_source(manifest, Path("m.engine"), stack), manifest),
            Recipe.of(manifest),
        )
    assert ir.to_proto(again) == ir.to_proto(given[-1])


def test_only_what_tensorrt_refuses_is_lowered_even_in_a_branch_or_unnamed():
    model = proto(
        """(float[2,6] x, int64[2,6] at, bool go) => (int64[2,1] rows, int64[1] y, float[2,6] z) {
            rows = ArgMax<axis=1>(x)
            z = ScatterElements<axis=1, reduction="add">(x, at, x)
            y = If(go) <
                then_branch = a () => (int64[1] p) { v = Gather(x, one)  p = ArgMax(v) },
                else_branch = b () => (int64[1] q) { w = Gather(x, one)  q = ArgMin(w) }>
        }""",
        one=1,
    )
    feeds = {"x": random(2, 6), "at": np.ones((2, 6), np.int64), "go": np.array(True)}
    said = " ".join(each.description for each in assert_builds(model, feeds).repairs)
    assert all(f"'{name}'" in said for name in ("z_node", "p", "q")) and "rows" not in said


def test_a_model_with_no_blocker_is_parsed_once_and_not_copied(monkeypatch):
    parsed, parse = [], Builder.parse
    monkeypatch.setattr(Builder, "parse", lambda s, g: parsed.append(g) or parse(s, g))
    with Builder(BuilderSettings(), None) as builder:
        found = lower_blockers(builder, graph := tidy(ir.load(mlp())), ())
    assert found.graph is graph and len(parsed) == 1 and not found.repairs


def test_export_keeps_the_operator():
    onnx.save(one_node("DFT", {"x": random(2, 8, 1)}, dynamic=False)[0], "model.onnx")
    trtsmith.export("model.onnx", "exported.onnx", precision="fp32")
    assert [node.op_type for node in onnx.load("exported.onnx").graph.node] == ["DFT"]


def test_a_form_that_changes_the_results_is_refused(monkeypatch):
    lower = lowerings()["arg-extreme"].rule
    with_rule(
        monkeypatch, lowerings(), "arg-extreme", lambda node, add: add("Add", lower(node, add), 1)
    )
    with pytest.raises(trtsmith.BuildError, match=r"changes its results.*ArgMax in 'node'"):
        assert_builds(*one_node("ArgMax", {"x": random(9)}, outputs=["int64"]))


def test_a_node_whose_form_is_refused_too_is_named_itself(monkeypatch):
    def with_a_large_determinant(node, add):
        return add("Cast", add("Det", add("Reshape", node.inputs[0], [1, 6, 6])), to=7)

    with_rule(monkeypatch, lowerings(), "arg-extreme", with_a_large_determinant)
    with pytest.raises(trtsmith.BuildError, match=r"node 'node' \(ArgMax\)") as refusal:
        assert_builds(*one_node("ArgMax", {"x": random(36)}, outputs=["int64"]))
    assert "Det" not in str(refusal.value)


def test_a_setting_that_is_an_input_is_asked_for_and_then_taken():
    inputs = {"x": random(2, 8, 1), "length": None, "axis": 1}
    model, feeds = one_node("DFT", inputs, opset=20, dynamic=False)
    with pytest.raises(trtsmith.BuildError, match="--values axis="):
        assert_builds(model, feeds)
    assert assert_builds(model, values={"axis": 1}).repairs[-1].name == "lowering"


def test_a_costly_form_says_so_and_is_refused_past_the_limit():
    onnx.save(one_node("DFT", {"x": random(1, 8, 1)})[0], "model.onnx")

    def facts(longest):
        return trtsmith.inspect("model.onnx", shapes={"x": f"1,8:8:{longest},1"})

    assert "tensor of" not in facts(64).repairs[0].description
    assert "a tensor of 64.0 MB" in facts(2000).repairs[0].description
    assert "The limit is 2 GiB" in facts(20000).blockers[0].why


def far_boxes():
    boxes = np.float32([[2900.3, 1.2, 2910.9, 6.1], [7.7, 0.4, 2999, 7]])
    inputs = {"x": random(1, 2, 8, 3000), "boxes": boxes, "at": np.array([0, 0])}
    return one_node("RoiAlign", inputs, ["at"], output_height=2, output_width=5, sampling_ratio=2)


def test_positions_stay_wide_and_the_data_does_not():
    model, feeds = far_boxes()
    graph = tidy(ir.from_proto(lowered(model)))
    wide = guarded(graph, ir.DataType.FLOAT16)
    assert all(node.name in wide for node in graph.graph if node.op_type == "Floor")
    result = assert_builds(model, feeds)
    assert result.verification.error < 2e-3 and result.mix.narrow_share > 0.5


def attention():
    inputs = {name: random(1, 2, 5, 6, seed=ord(name)) for name in "qkv"}
    return one_node("Attention", inputs, opset=23, dynamic=False)


HAS_ATTENTION = pytest.mark.skipif(not onnx.defs.has("Attention"), reason="needs opset 23")


@HAS_ATTENTION
def test_an_attention_that_has_no_kernel_of_its_own_builds():
    assert not assert_builds(*attention(), precision="fp32").repairs


@HAS_ATTENTION
@pytest.mark.gpu
def test_such_an_attention_is_right():
    assert_executes(*attention(), tolerance=2e-3)
