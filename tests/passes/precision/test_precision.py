import math

import models
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import error, random, reference

import trtsmith
from trtsmith.optimize import driver
from trtsmith.passes.precision.search import needed_items


def export(source, precision="fp16", **options):
    result = trtsmith.export(source, "out.onnx", precision=precision, **options)
    onnx.checker.check_model("out.onnx", full_check=True)
    return {kept.node: kept.reason for kept in result.mix.kept_wide}, result


def casts():
    return [node for node in onnx.load("out.onnx").graph.node if node.op_type == "Cast"]


def holds_on(source, tolerance=1e-2, **inputs):
    outputs = trtsmith.load("out.onnx", device="cpu")(inputs)
    return all(error(outputs[k], v) < tolerance for k, v in reference(source, **inputs).items())


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_harmless_graph_is_all_narrow_between_two_casts(precision):
    kept, result = export(models.residual_cnn(), precision, batch="1:2:4")
    assert (kept, result.mix.narrow_share, len(casts())) == ({}, 1, 2)
    assert {spec.dtype for spec in result.inputs + result.outputs} == {"float32"}
    assert result.size_bytes < 0.55 * models.residual_cnn().stat().st_size
    assert result.verification.error > 1e-5  # The rounding is real.


def test_overflow_keeps_only_its_own_nodes_wide():
    kept, result = export(models.overflowing(), batch=4)
    assert set(kept) == {"upper_node", "down_node"}
    assert all(reason.startswith("overflow") for reason in kept.values())
    assert (len(casts()), result.mix.narrow_share > 0.95) == (4, True)


@pytest.mark.parametrize(
    ("body", "nodes", "cause"),
    [
        (
            "s = Mul(a, k)  t = Mul(s, k)  u = Div(t, k)  b = Div(u, k)",
            {"t_node", "u_node"},
            "underflow",
        ),
        ("up = Add(a, far)  b = Sub(up, far)", {"up_node", "b_node"}, "cancellation"),
    ],
)
def test_faults_among_values_that_are_in_range(body, nodes, cause):
    source = models.save(
        f"(float[4,16] x) => (float[4,16] y) {{ a = MatMul(x, w)  {body}  y = MatMul(b, w) }}",
        w=random(16, 16, scale=0.25),
        k=3e-4,
        far=2000.0,
    )
    kept, _ = export(source)
    assert set(kept) == nodes
    assert all(reason.startswith(cause) for reason in kept.values())


@given(st.integers(1, 3000), st.sets(st.integers(0, 2999), max_size=6))
def test_the_search_finds_exactly_the_culprits_in_k_log_n_trials(count, picks):
    order, trials = [str(i) for i in range(count)], []
    culprits = {str(pick % count) for pick in picks}

    def passes(names):
        trials.append(names)
        return culprits <= set(names)

    assert set(needed_items(order, passes, lambda: True)) == culprits
    assert len(trials) <= 1 + len(culprits) * (2 * math.log2(count) + 3)


@given(st.integers(1, 60), st.randoms(use_true_random=False), st.integers(1, 30))
def test_the_search_ends_on_the_last_set_that_passed(count, chance, budget):
    passed, turns = [[str(i) for i in range(count)]], iter(range(budget, 0, -1))

    def passes(names):
        if verdict := chance.random() < 0.5:
            passed.append(list(names))
        return verdict

    assert needed_items(passed[0], passes, lambda: next(turns, 0)) == passed[-1]


def test_a_culprit_among_many_nodes_costs_few_evaluations():
    steps = [f"t{i + 1} = Neg(t{i})" for i in range(300)]
    steps[170] = "up = Add(t170, far)  t171 = Sub(up, far)"
    source = models.save(
        f"(float[4,16] t0) => (float[4,16] t300) {{ {' '.join(steps)} }}", far=2000.0
    )
    kept, result = export(source)
    assert set(kept) == {"up_node", "t171_node"}
    assert result.mix.evaluations <= 16


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(a, a)  t = ReduceSum(s, last)  n = Sqrt(t)  m = Max(n, tiny)  y = Div(a, m)",
        "n = ReduceL2<axes=[1]>(a)  m = Clip(n, tiny)  y = Div(a, m)",
        """c = ReduceMean<axes=[1]>(a)  d = Sub(a, c)  s = Pow(d, two)  v = ReduceMean<axes=[1]>(s)
           e = Add(v, tiny)  n = Sqrt(e)  y = Div(d, n)""",
    ],
)
def test_norms_hold_on_values_that_the_samples_never_showed(body):
    source = models.save(
        f"(float[2,16] x) => (float[2,16] y) {{ a = MatMul(x, w)  {body} }}",
        w=random(16, 16, scale=0.25), last=[1], tiny=1e-12, two=2.0,
    )  # fmt: skip
    kept, _ = export(source)
    assert "a_node" not in kept
    assert holds_on(source, x=random(2, 16) * np.float32([[500], [0]]))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_masks_hold_on_padded_and_fully_masked_rows(precision):
    source, ids = models.attention(), np.arange(18).reshape(3, 6)
    kept, _ = export(source, precision, shapes={"ids": "3,6"}, data={"ids": ids, "mask": ids >= 0})
    assert set(kept) == {"bias_node", "masked_node", "p_node"}
    assert holds_on(source, 2e-2, ids=ids, mask=np.int64([[1] * 6, [1, 1, 0, 0, 0, 0], [0] * 6]))


def test_time_step_angles_stay_wide():
    source = models.save(
        "(float[2,1] t) => (float[2,16] y) { a = Mul(t, f)  s = Sin(a)  y = MatMul(s, w) }",
        f=np.linspace(0.1, 1, 16), w=random(16, 16),
    )  # fmt: skip
    export(source)
    assert holds_on(source, t=np.float32([[999], [871]]))


def test_shared_constants_resize_scales_stale_notes_and_subgraphs_stay_well_typed():
    model = models.proto(
        """(float[1,2,4,4] x, bool c) => (float[1,2,8,8] y, float[1,2,4,4] a) {
            a = Mul(x, k)  b = Mul(a, k)  r = Resize<mode="linear">(b, , scales)
            y = If(c) <then_branch = t () => (float[1,2,8,8] p) { p = Add(r, k) },
                       else_branch = e () => (float[1,2,8,8] q) { q = Identity(r) }>
        }""",
        k=1.5,
        scales=np.float32([1, 1, 2, 2]),
    )
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, [1, 2, 4, 4]))
    onnx.save(model, "model.onnx")
    options = {"keep_wide": ["b_node"], "save_onnx": "out.onnx", "targets": ["sm86"]}
    trtsmith.build("model.onnx", "m.engine", **options)
    onnx.checker.check_model("out.onnx", full_check=True)
    for branch in (True, False):
        assert holds_on("model.onnx", x=random(1, 2, 4, 4), c=np.array(branch))


def test_sizes_computed_in_floats_stay_exact():
    source = models.save(
        """(float[T] x) => (float[H] y) {
            s = Shape(x)  f = Cast<to=1>(s)  h = Mul(f, half)  n = Cast<to=7>(h)
            r = Relu(x)  y = Slice(r, zero, n)
        }""",
        half=0.5,
        zero=[0],
    )
    export(source, shapes={"x": "2:4:5000"})
    assert holds_on(source, x=random(4102))


def test_pins_by_name_pattern_and_operator():
    for pin, nodes in [
        ("c_node", {"c_node"}),
        ("[ab]_*", {"a_node", "b_node"}),
        ("Relu", {"c_node"}),
    ]:
        kept, _ = export(models.mlp(), batch=2, keep_wide=[pin])
        assert kept == dict.fromkeys(nodes, "pinned by the user")
    with pytest.raises(trtsmith.InputError, match="matches no node"):
        export("model.onnx", batch=2, keep_wide=["Conv"])


def test_a_graph_left_all_wide_says_so():
    source = models.save("(float[2,8] x) => (float[2,8] y) { e = Exp(x)  y = Log(e) }")
    _, result = export(source, data=20 + random(2, 8))
    assert "this is an FP32 graph" in result.notes[0]


def test_auto_without_a_gpu_says_how_it_chose(cli):
    command = (
        "build",
        models.mlp(),
        "-o",
        "m.engine",
        "--batch",
        "2",
        "--precision",
        "auto",
        "--json",
    )
    result = cli(*command).json
    assert result["precision"] == "fp16"
    assert "nothing was timed" in result["trials"][0]["reason"]
    assert cli(*command, "--tolerance", "1e-6").json["precision"] == "fp32"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "int8-weights", "fp8"])
def test_each_precision_executes(precision):
    source, x = models.mlp(), random(64, 16)
    result = trtsmith.build(source, "m.engine", batch=16, precision=precision, data=x)
    assert (result.precision, result.verification.engine_executed) == (precision, True)
    with trtsmith.load("m.engine") as engine:
        assert (
            error(engine(x[:16])["y"], reference(source, x=x[:16])["y"])
            < result.verification.tolerance
        )


@pytest.mark.gpu
def test_masks_and_overflow_hold_in_the_engine():
    inputs = {"ids": np.arange(12).reshape(2, 6), "mask": np.int64([[1, 1, 1, 0, 0, 0], [0] * 6])}
    for source, shapes, feeds in [
        (models.attention("a.onnx"), {"ids": "2,6"}, inputs),
        (models.overflowing("o.onnx"), {"x": "2,16"}, {"x": random(2, 16)}),
    ]:
        trtsmith.build(source, "m.engine", shapes=shapes)
        with trtsmith.load("m.engine") as engine:
            assert error(engine(feeds)["y"], reference(source, **feeds)["y"]) < 1e-2


@pytest.mark.gpu
def test_an_engine_that_misses_is_never_written(cli, tmp_path):
    options = "--batch", "16", "--precision", "fp32", "--tolerance", "1e-9", "--json"
    found = cli("build", models.mlp(), "-o", "m.engine", *options, gpu=True, status=1).json
    assert found["verification"]["engine_executed"]
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.gpu
def test_auto_keeps_the_fastest_precision_that_passes():
    result = trtsmith.build(models.mlp(), "m.engine", batch=16, precision="auto", tolerance=2e-2)
    times = {trial.option: trial.device_ms for trial in result.trials if trial.device_ms}
    assert {"fp16", "bf16", "fp32"} <= set(times)
    assert [trial.option for trial in result.trials if trial.kept] == [result.precision]
    assert times[result.precision] <= times["fp16"]


def test_integer_inputs_keep_their_values_though_noise_is_small():
    source = models.save(
        """(float[2,4] x, int64[2,1] k) => (float[2,5] y) {
            a = Relu(x)  f = Cast<to=1>(k)  y = Concat<axis=1>(a, f)
        }"""
    )
    export(source)
    inputs = {"x": random(2, 4), "k": np.array([[3001], [70_000]])}
    assert trtsmith.load("out.onnx")(inputs)["y"][:, 4].tolist() == [3001, 70_000]


def test_a_source_in_fp16_counts_as_narrow():
    _, result = export(models.save("(float16[2,8] x) => (float16[2,8] y) { y = Relu(x) }"))
    assert (result.mix.narrow_share, result.notes) == (1, ())


def test_the_finished_result_has_the_last_word(monkeypatch):
    """The whole check here spoils one node if it is narrow, which no emulation could foresee."""
    check_graph = driver.check_graph

    def spoilt(model, graph, tolerance):
        graph = graph.clone()
        (relu,) = (node for node in graph.graph if node.name == "c_node")
        if relu.outputs[0].dtype.name == "FLOAT16":
            relu.op_type = "Abs"
        return check_graph(model, graph, tolerance)

    monkeypatch.setattr(driver, "check_graph", spoilt)
    candidate = trtsmith.export(models.mlp(), "out.onnx", batch=8, precision="fp16")
    assert candidate.verification.passed
    assert [kept.node for kept in candidate.mix.kept_wide] == ["c_node"]
