"""Each recipe is evaluated once, and a miss that is no fault of TensorRT is mended."""

from dataclasses import replace

import models
import numpy as np
import pytest
from spoiling import Spoilt, compiler, spoil, with_rule

from trtsmith.errors import ExecutionError
from trtsmith.formats.options.groups import Pretrained
from trtsmith.formats.processor import Processor
from trtsmith.optimize.proposers import rounding
from trtsmith.optimize.speed.clock import timed_cases
from trtsmith.passes.rewrites import rewrites
from trtsmith.runtime.cuda import Gpu


def faithfully(graph, plan):
    return Spoilt(graph, lambda node: False)


@pytest.mark.parametrize("execute", [None, faithfully])
def test_a_rewrite_that_causes_a_miss_is_dropped_and_named(monkeypatch, execute):
    def wrong(node, add):
        return add("Abs", node.inputs[0]) if node.op_type == "Relu" else None

    with_rule(monkeypatch, rewrites(), "weighted-sum", wrong)
    with compiler(models.residual_cnn(), execute, batch=2) as made:
        engine = made.compile("fp16")
    assert engine.verification.passed
    assert list(engine.recipe.rewrites) == ["channel-padding", "small-map-mean"]
    (note,) = made.notes(engine)
    assert note.startswith("The rewrite weighted-sum was dropped") and "Output 'y' misses" in note


def test_with_no_gpu_a_graph_that_misses_is_never_built():
    with compiler(models.overflowing(), None) as made:
        assert made.compile("fp16").miss
        assert not list(made.compiler.builder._folder.glob("*.engine"))


def with_three_digits(graph, plan):
    """Errs by about as much as TF32 does in a deep model."""
    last = graph.graph.outputs[0].producer().name
    return Spoilt(graph, lambda node: node.name == last, factor=1.006, rows=1)


def test_the_default_for_fp32_allows_for_tf32_and_says_so():
    with compiler(models.residual_cnn(), with_three_digits, precision="fp32") as made:
        verification = made.compile("fp32").verification
    assert 2e-3 < verification.error < verification.tolerance == 2e-2
    assert any("TF32" in note for note in verification.notes)


def test_a_given_tolerance_makes_no_allowance_for_tf32():
    options = {"precision": "fp32", "tolerance": 2e-3}
    with compiler(models.residual_cnn(), with_three_digits, **options) as made:
        verification = made.compile("fp32").verification
    assert not verification.passed and "TF32" not in str(verification.notes)


def test_exact_profiles_with_which_the_engine_fails_are_dropped_and_named():
    def execute(graph, plan):
        if len(plan.profiles) > 1:
            raise ExecutionError("TensorRT could not use profile 1.")
        return faithfully(graph, plan)

    with compiler(models.mlp(), execute) as made:
        engine = made.compile("fp16")
    assert engine.verification.passed and len(engine.plan.profiles) == 1
    (note,) = made.notes(engine)
    assert "no exact profiles" in note and "could not use profile 1" in note


def test_a_jetson_gets_only_the_exact_profiles_that_are_asked_for():
    for options, count in (({}, 0), ({"batches": [2]}, 1), ({"exact_budget": "32M"}, 3)):
        with compiler(models.mlp(), None, **options) as made:
            made.compiler.builder.gpu = Gpu(0, "Orin", "sm87", integrated=True)
            assert len(made.compiler.exact_profiles) == count


@pytest.mark.parametrize(
    ("tokenizer", "lengths", "kept"),
    [
        ("{}", "2:32:64", False),
        ("{}", "16:32:64", True),
        ("{}", "8", True),
        (None, "2:32:64", True),
    ],
)
def test_a_length_that_no_text_has_is_checked_but_not_timed_or_built_for(tokenizer, lengths, kept):
    source = models.save("(float[N,L] x) => (float[N,L] y) { y = Relu(x) }")
    with compiler(source, None, batch=None, shapes={"x": f"1:2:3,{lengths}"}) as made:
        text = Pretrained("", processor=Processor(tokenizer=tokenizer))
        made.compiler.spec = replace(made.compiler.spec, pretrained=text)
        assert "min" in [case.label for case in made.model.reference.cases]
        assert ("min" in [case.label for case in timed_cases(made.compiler)]) == kept
        assert [p["x"][0].min for p in made.compiler.exact_profiles] == [2, *[1] * kept, 3]


def test_a_recipe_is_built_and_run_once_however_it_is_spelled():
    plans = []

    def execute(graph, plan):
        plans.append(plan)
        return faithfully(graph, plan)

    with compiler(models.residual_cnn(), execute, batch=2) as made:
        node = made.model.graph.graph[-1].name
        first = made.compile("fp16", wide={node: "one reason"})
        again = made.compile("fp16", wide={node: "another"})
        assert made.driver.evaluate(first.recipe) is again is first and len(plans) == 1
        assert again.recipe.types.wide == {node: "another"}
        assert made.compile("fp16").plan is not first.plan and len(plans) == 2


def coarse_sums(graph, plan):
    """Errs in a product that sums in FP16."""
    return Spoilt(
        graph,
        lambda n: n.op_type == "MatMul" and n.inputs[0].dtype.name == "FLOAT16",
        factor=1.012,
        rows=1,
    )


def test_sums_get_fp32_before_any_node_does():
    with compiler(models.mlp(), coarse_sums, batch=2) as made:
        fitted = made.search.fastest(None, None)
    assert [each.way for each in fitted.outcome.recipe.workarounds] == ["sum-in-fp32"]
    assert fitted.mix.narrow_share == 1 and not fitted.mix.kept_wide
    weights = (v for v in fitted.outcome.graph.graph.initializers.values() if len(v.shape) == 2)
    assert {value.dtype.name for value in weights} == {"FLOAT16"}


def test_sums_that_gain_nothing_are_left_out():
    def coarse_relu(graph, plan):
        return Spoilt(
            graph,
            lambda n: n.op_type == "Relu" and n.inputs[0].dtype.name == "FLOAT16",
            factor=1.02,
            rows=1,
        )

    with compiler(models.mlp(), coarse_relu, batch=2) as made:
        fitted = made.search.fastest(None, None)
    assert not fitted.outcome.recipe.workarounds
    assert [each.operator for each in fitted.mix.kept_wide] == ["Relu"]


def test_a_call_that_meets_a_metric_by_itself_shows_no_gain():
    def coarse_bias(graph, plan):
        def is_coarse(node):
            return node.op_type == "Add" and node.inputs[0].dtype.name == "FLOAT16"

        return Spoilt(graph, is_coarse, factor=1.03, rows=1)

    np.save("data.npy", models.random(400, 16))
    options = dict(data="data.npy", metrics=["y=top1:0.995"], tolerance=0.1)
    with compiler(models.mlp(b1=models.random(32, seed=2)), coarse_bias, **options) as made:
        fitted = made.search.fastest(None, None)
    assert not fitted.outcome.recipe.workarounds and fitted.mix.kept_wide


@pytest.mark.parametrize(
    ("left", "chosen"),
    [([1.05, 0.96], 1), ([0.9, 0.6, 0.1], 1), ([1.5, 1.4], 0), ([1.9, 1.85], None), ([9, 1.2], 1)],
)
def test_the_cheapest_step_that_serves_is_taken(left, chosen):
    assert rounding._cheapest_that_serves([each / 2 for each in left], 2) == chosen


def test_a_convolution_that_costs_little_gets_fp32_with_the_sums():
    source = models.save(
        """(float[N,1,8,8] x) => (float[N,512] y) {
            c = Conv(x, k)  f = Flatten(c)  y = MatMul(f, w) }""",
        k=models.random(2, 1, 1, 1),
        w=models.random(128, 512, scale=0.1),
    )

    def coarse(graph, plan):
        return Spoilt(
            graph,
            lambda n: n.op_type == "Conv" and n.inputs[0].dtype.name == "FLOAT16",
            factor=1.02,
            rows=1,
        )

    with compiler(source, coarse, batch=2) as made:
        fitted = made.search.fastest(None, None)
    assert [(each.node, "sums" in each.reason) for each in fitted.mix.kept_wide] == [
        ("c_node", True)
    ]
    assert fitted.mix.narrow_share > 0.95


@pytest.mark.parametrize(
    ("coarse", "ways"), [(["Tanh"], []), (["Tanh", "MatMul"], ["sum-in-fp32"])]
)
def test_an_approximate_gelu_that_misses_is_dropped_after_one_whole_engine(coarse, ways):
    source = models.save(
        """(float[N,16] x) => (float[N,16] y) {
            a = MatMul(x, w)  d = Div(a, root)  e = Erf(d)  s = Add(e, one)  m = Mul(a, s)
            y = Mul(m, half) }""",
        w=models.random(16, 16, scale=0.3),
        **{n: np.float32(v) for n, v in {"root": 2**0.5, "one": 1, "half": 0.5}.items()},
    )
    whole = []

    def execute(graph, plan):
        whole.extend([plan] * (len(plan.profiles) > 1))
        spoilt = spoil(graph, lambda n: n.op_type == "Tanh", 1.06)
        return coarse_sums(spoilt, plan) if "MatMul" in coarse else faithfully(spoilt, plan)

    with compiler(source, execute) as made:
        fitted = made.search.fastest(None, None)
    assert [each.way for each in fitted.outcome.recipe.workarounds] == ways
    assert fitted.mix.narrow_share == 1 and not fitted.mix.kept_wide and len(whole) == 2
    assert [note.split(",")[0] for note in fitted.notes] == ["The rewrite tanh-gelu was dropped"]
