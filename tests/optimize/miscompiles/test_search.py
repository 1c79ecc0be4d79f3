"""Engines are really built. What executes them spoils a pattern, as a faulty fusion would."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import models
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from models import random
from spoiling import Spoilt, compiler, feeder, fused

import trtsmith
from trtsmith.core.staging import Staging
from trtsmith.errors import ToleranceError
from trtsmith.formats.planfile import PlanFile
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Workaround
from trtsmith.graph.io import read_model, serialise
from trtsmith.prepare.replay import as_built
from trtsmith.publish.files import publish_engine, reserve_outputs
from trtsmith.runtime.onnxruntime.runner import OnnxRunner


def layers(*activations):
    steps = " ".join(
        f"m{i} = MatMul(x{i}, w)  a{i} = Add(m{i}, b)  x{i + 1} = {operator}(a{i})"
        for i, operator in enumerate(activations)
    )
    rotation = np.linalg.qr(random(16, 16))[0]
    text = f"(float[N,16] x0) => (float[N,16] x{len(activations)}) {{ {steps} }}"
    return models.save(text, opset=18, w=rotation, b=random(16, scale=0.1))


def spoiling(wrong, **how):
    return lambda graph, plan: Spoilt(graph, wrong, **how)


def test_a_fusion_is_broken_in_all_like_layers_and_the_manifest_gives_that_graph_again():
    source = layers("Elu", "Tanh", "Elu", "Tanh", "Elu")
    with compiler(source, spoiling(fused("Add", "Tanh"))) as made, Staging() as staging:
        fitted = made.search.fastest(None, None)
        result = publish_engine(
            made.compiler, fitted, None, reserve_outputs(staging, "m.engine", made.spec)
        )
    assert result.verification.passed and result.mix.narrow_share == 1
    assert json.loads(Path("m.engine.json").read_text())["workarounds"] == [
        {"way": "negate-inputs", "nodes": ["x2_node", "x4_node"], "fault_at": "x2_node"}
    ]
    assert "computes node 'x2_node' wrongly" in result.notes[0]
    assert "the fusion is broken ahead of 'x2_node' and 1 more" in result.notes[0]
    assert [spec.name for spec in result.inputs + result.outputs] == ["x0", "x5"]
    again = as_built(made.model.graph, Recipe.of(PlanFile.read(Path("m.engine")).manifest))
    assert serialise(again) == serialise(fitted.outcome.graph)


def test_a_long_graph_is_searched_in_sections_and_two_faults_are_both_avoided():
    source, sizes = layers(*["Elu"] * 9, "Tanh", *["Elu"] * 12, "Softsign", "Elu"), []

    def execute(graph, plan):
        sizes.append(len(graph.graph))
        return Spoilt(graph, lambda n: fused("Add", "Tanh")(n) or fused("Add", "Softsign")(n))

    with compiler(source, execute, precision="fp32", exact_budget=0) as made:
        engine = made.compile("fp32")
        assert {each.fault_at for each in engine.recipe.workarounds} == {"x10_node", "x23_node"}
        assert sum(size > 32 + 4 for size in sizes) <= 6  # Only candidates are built whole.
        sizes.clear()
        assert made.compile("fp32", fp16_io=True).recipe.workarounds == engine.recipe.workarounds
        assert len(sizes) == 1  # What was learnt is kept for the next graph.


def test_a_way_that_mends_only_the_smallest_part_is_passed_over():
    def execute(graph, plan):
        fences_fail = len(graph.graph) > 16
        return Spoilt(
            graph,
            lambda n: fused("Add", "Softsign")(n) or (fences_fail and n.op_type == "Softsign"),
        )

    source = layers(*["Elu"] * 12, "Softsign", *["Elu"] * 8)
    with compiler(source, execute, precision="fp32", exact_budget=0) as made:
        engine = made.compile("fp32")
    assert [each.way for each in engine.recipe.workarounds] == ["spell-out"]


@pytest.mark.parametrize(
    ("activation", "wrong", "way"),
    [
        ("Softsign", lambda node: True, "spell-out"),
        ("Tanh", lambda node: node.inputs[0].dtype == ir.DataType.FLOAT16, "widen"),
        ("Tanh", lambda node: feeder(node) != "Reshape", "copy-inputs"),
    ],
)
def test_dearer_ways_are_taken_where_cheap_ones_fail(activation, wrong, way):
    execute = spoiling(lambda node: node.op_type == activation and wrong(node))
    with compiler(layers(activation), execute, exact_budget=0) as made:
        engine = made.compile("fp16")
    assert engine.verification.passed
    assert [(each.way, each.nodes) for each in engine.recipe.workarounds] == [(way, ("x1_node",))]


def test_cores_and_timings_do_not_decide_the_workaround(monkeypatch):
    class Timed(Spoilt):
        def _device_seconds(self, inputs, runs):
            pytest.fail("The search timed an engine.")

    def found_on(cores):
        monkeypatch.setattr("trtsmith.optimize.compiler.room_for", lambda _: cores)
        sizes = []

        def execute(graph, plan):
            sizes.append(len(graph.graph))
            return Timed(graph, fused("Add", "Softsign"))

        source = layers("Elu", "Softsign", "Elu")
        with compiler(source, execute, precision="fp32", exact_budget=0) as made:
            return made.compile("fp32").recipe.workarounds, sorted(sizes)

    (on_one, tried_on_one), (on_three, tried_on_three) = found_on(1), found_on(3)
    assert on_one == on_three == (Workaround("negate-inputs", ("x2_node",), "x2_node"),)
    assert not Counter(tried_on_one) - Counter(tried_on_three)  # More cores only try more at once.


def test_a_later_build_starts_from_the_workaround_and_still_verifies(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSMITH_CACHE", str(tmp_path / "cache"))

    def built(wrong, precision="fp16"):
        plans = []

        def execute(graph, plan):
            plans.append(plan)
            return Spoilt(graph, wrong)

        with compiler(
            layers("Softsign"), execute, exact_budget=0, cache=True, tolerance=0.05
        ) as made:
            engine = made.compile(precision)
        assert engine.verification.passed
        return [each.way for each in engine.recipe.workarounds], len(plans)

    ways, count = built(fused("Add", "Softsign"))
    assert ways == ["negate-inputs"] and count > 2
    assert built(fused("Add", "Softsign")) == (ways, 1)
    assert built(lambda node: False, "bf16") == ([], 1)
    assert built(lambda node: node.op_type == "Softsign")[0] == ["negate-inputs", "spell-out"]


def test_where_nothing_helps_the_smallest_graph_is_saved_beside_earlier_files():
    earlier = {"m.engine": b"an engine", "m.fault.onnx": b"a graph"}
    for name, content in earlier.items():
        Path(name).write_bytes(content)
    source, wrong = layers("Elu", "Tanh", "Elu"), lambda node: node.op_type == "Tanh"
    with (
        compiler(source, spoiling(wrong), Path("m.engine")) as made,
        pytest.raises(ToleranceError, match="computes node 'x2_node' wrongly") as raised,
    ):
        made.compile("fp16")
    assert raised.value.final and not raised.value.verification.passed
    assert "'m.fault-2.onnx' shows it on the inputs in 'm.fault-2.npz'" in str(raised.value)
    assert {name: Path(name).read_bytes() for name in earlier} == earlier
    assert set(os.listdir()) == {"model.onnx", "m.fault-2.onnx", "m.fault-2.npz", *earlier}
    onnx.checker.check_model("m.fault-2.onnx", full_check=True)
    saved, inputs = read_model(Path("m.fault-2.onnx")), dict(np.load("m.fault-2.npz"))
    assert [node.op_type for node in saved.graph] == ["Tanh"]
    right = OnnxRunner(saved, literal=True)(inputs)["x2"]
    assert models.error(Spoilt(saved, wrong)(inputs)["x2"], right) > 1


def test_a_small_miss_is_left_to_the_search_for_wider_types():
    plans = []

    def execute(graph, plan):
        plans.append(plan)
        return Spoilt(graph, fused("Add", "Elu"), factor=1.025)

    with compiler(layers("Elu"), execute) as made:
        assert made.compile("fp16").miss
    # After the whole engine, one call is tried as it is and with wider sums.
    assert [len(plan.profiles) > 1 for plan in plans] == [True, False, False]


def diluted():
    """A Tanh, far from the end, gives a small share of the output."""
    chain = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(40))
    return models.save(
        f"""(float[N,16] x) => (float[N,16] y) {{
            a = Add(x, small)  t0 = Tanh(a)  {chain}  share = Mul(t40, small)  y = Add(x, share)
        }}""",
        small=0.01,
    )


def test_a_gross_fault_that_makes_only_a_small_miss_is_found_too():
    with compiler(diluted(), spoiling(fused("Add", "Tanh")), exact_budget=0) as made:
        engine = made.compile("fp16")
    assert [each.fault_at for each in engine.recipe.workarounds] == ["t0_node"]


def test_rounding_that_is_left_beside_a_fault_goes_back_to_the_search():
    def execute(graph, plan):
        if any(node.op_type == "Neg" for node in graph.graph):
            return Spoilt(graph, fused("Add", "Elu"), factor=1.025)
        return Spoilt(graph, fused("Add", "Tanh"))

    with compiler(layers("Tanh", "Elu"), execute) as made:
        assert made.compile("fp16").miss.error < 0.05


def test_an_overflow_that_the_emulation_shares_is_no_fault_of_tensorrt():
    with (
        compiler(models.overflowing(), spoiling(lambda node: False)) as made,
    ):
        assert re.search("NaN|Inf", made.compile("fp16").miss.first_miss())


def test_rounding_ahead_of_a_jump_is_no_fault_of_tensorrt():
    source = models.save(
        """(float[N,16] x) => (float[N,16] y) {
            a = Mul(x, zero)  b = Add(a, one)  c = Relu(b)  y = Floor(c)
        }""",
        zero=1e-9,
        one=1.0005,
    )
    with (
        compiler(source, spoiling(fused("Add", "Relu"), factor=0.999), precision="fp32") as made,
    ):
        assert made.compile("fp32").miss.error > 0.5


def test_a_fault_that_does_not_come_again_is_refused_and_nothing_is_invented():
    def execute(graph, plan):
        return Spoilt(graph, lambda node: node.op_type == "Tanh" and len(plan.profiles) > 1)

    with (
        compiler(layers("Tanh"), execute, Path("m.engine")) as made,
        pytest.raises(ToleranceError, match="--exact-budget 0") as raised,
    ):
        made.compile("fp16")
    assert raised.value.final and os.listdir() == ["model.onnx"]


def test_the_search_ends_in_time(monkeypatch):
    monkeypatch.setattr("trtsmith.optimize.proposers.workarounds.SECONDS", 0)
    with (
        compiler(layers("Tanh"), spoiling(fused("Add", "Tanh")), Path("m.engine")) as made,
        pytest.raises(ToleranceError, match=r"no workaround was found in \d+ s") as raised,
    ):
        made.compile("fp16")
    assert raised.value.final
    assert Path("m.fault.onnx").exists()


def test_a_result_says_that_the_deadline_ended_the_search(monkeypatch):
    monkeypatch.setattr("trtsmith.optimize.proposers.workarounds.SECONDS", 0)

    def in_16_bits(node):
        return fused("Add", "Tanh")(node) and node.inputs[0].dtype == ir.DataType.FLOAT16

    with compiler(diluted(), spoiling(in_16_bits), exact_budget=0) as made:
        assert any("cut short" in note for note in made.search.fastest(None, None).notes)


def real_faults():
    """Graphs that TensorRT-RTX 1.6.1 computes wrongly, with their options."""
    yield (
        """(float[N,16] x) => (float[N,16] y) {
            s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
            y = If(c) <then_branch = a() => (float[N,16] p) { p = Relu(x) },
                       else_branch = b() => (float[N,16] q) { q = Neg(x) }>
        }""",
        {"zero": 0.0},
        {"batch": "1:2:8"},
    )
    yield "(int64[4,5] x) => (int64[4,5] y) { y = Trilu(x) }", {}, {}


@pytest.mark.gpu
@pytest.mark.parametrize(("text", "weights", "options"), list(real_faults()), ids=["If", "Trilu"])
def test_a_real_fault_is_avoided(text, weights, options):
    source = models.save(text, **weights)
    result = trtsmith.build(source, "m.engine", **options)
    if result.tensorrt.startswith("TensorRT-RTX 1.6.1"):
        assert any("To avoid that" in note for note in result.notes)
    again = trtsmith.build(source, "m.engine", recipe="m.engine.json")
    assert again.verification.engine_executed
    assert {note for note in result.notes if "To avoid that" in note} <= set(again.notes)
    with trtsmith.load("m.engine") as engine:
        shape = (7, 16) if options else (4, 5)
        x = (random(*shape, seed=5) * 9).astype(engine.inputs[0].dtype)
        assert models.error(engine(x)["y"], models.reference(source, x=x)["y"]) < 1e-2
