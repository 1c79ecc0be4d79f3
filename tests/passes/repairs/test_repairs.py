"""Graphs that TensorRT would refuse or misread as they are."""

from pathlib import Path

import models
import numpy as np
import onnx
import pytest
from models import random

import trtsmith
from trtsmith import InputError
from trtsmith.core.files import sha256
from trtsmith.formats.manifest import Manifest
from trtsmith.frontends.sources.opening import recorded_batch


@pytest.fixture(params=["graph", pytest.param("engine", marks=pytest.mark.gpu)])
def built(request):
    """Builds `model.onnx`, and gives the result and the engine, or the graph that it was given."""
    on_gpu = request.param == "engine"

    def build(**options):
        options = {"precision": "fp32", "exact_budget": 0, "save_onnx": "given.onnx"} | options
        result = trtsmith.build(
            "model.onnx", "m.engine", targets=["sm86"] * (not on_gpu), **options
        )
        return result, trtsmith.load("m.engine" if on_gpu else "given.onnx")

    return build


def names(result):
    return [repair.name for repair in result.repairs]


TOKEN = np.tile(random(1, 1, 4), (2, 1, 1))
TRACED = {
    "flatten": (1, "(float[1,3,4] x) => (float[1,12] y) { y = Reshape(x, s) }", {"s": [1, -1]}),
    "declared dynamic": (1, "(float[N,3,4] x) => (float[N,12] y) { y = Reshape(x, s) }", {"s": [1, -1]}),
    "declared dynamic, at 2": (2, "(float[N,3,4] x) => (float[N,12] y) { y = Reshape(x, s) }", {"s": [2, 12]}),
    "merged with time": (
        1,
        """(float[1,3,4] x) => (float[1,3,4] y) {
            t = Transpose<perm=[1,0,2]>(x)  f = Reshape(t, a)  m = MatMul(f, w)  r = Reshape(m, b)
            y = Transpose<perm=[1,0,2]>(r) }""",
        {"a": [3, 4], "b": [3, 1, 4], "w": random(4, 4)},
    ),
    "expanded token": (
        2,
        "(float[2,3,4] x) => (float[2,4,4] y) { e = Expand(t, s)  y = Concat<axis=1>(e, x) }",
        {"t": TOKEN[:1], "s": [2, 1, 4]},
    ),
    "token expanded to a measured size": (
        2,
        """(float[2,3,4] x) => (float[2,4,4] y) {
            n = Shape<end=1>(x)  s = Concat<axis=0>(n, rest)  e = Expand(t, s)
            y = Concat<axis=1>(e, x) }""",
        {"t": TOKEN, "rest": [1, 4]},
    ),
    "tiled token": (
        1,
        "(float[1,3,4] x) => (float[1,5,4] y) { e = Tile(t, s)  y = Concat<axis=1>(e, x) }",
        {"t": TOKEN[:1], "s": [1, 2, 1]},
    ),
    "resized": (1, "(float[1,3,4] x) => (float[1,3,8] y) { y = Resize(x, , , s) }", {"s": [1, 3, 8]}),
    "in a branch": (
        1,
        """(float[1,3,4] x) => (float[1,12] y) {
            q = Mul(x, x)  m = Size(x)  two = Mod(m, five)  c = Less(two, five)
            y = If(c) <then_branch = a() => (float[1,12] p) { p = Reshape(x, s) },
                       else_branch = b() => (float[1,12] r) { r = Reshape(q, s) }> }""",
        {"s": [1, 12], "five": 5},
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", TRACED)
def test_a_traced_batch_becomes_dynamic_and_equals_its_samples_run_singly(built, kind):
    traced, text, weights = TRACED[kind]
    models.save(text, **weights)
    result, model = built(batch="1:2:6")
    assert names(result) == ["dynamic-batch", *(["fixed-branches"] if "If" in text else [])]
    x = random(6, 3, 4, seed=3)
    singly = [models.reference("model.onnx", x=part)["y"] for part in np.split(x, 6 // traced)]
    assert models.error(model(x[:5])["y"], np.concatenate(singly)[:5]) < 2e-3
    candidate = "m.engine" if model.is_engine else "given.onnx"
    assert trtsmith.verify(
        "model.onnx", candidate, batch=None if model.is_engine else "1:2:6"
    ).passed


def test_only_the_batch_option_says_that_axis_0_is_a_batch(built):
    text = """(float[T,4] x) => (float[1,4,S] y) {
        b = Reshape(x, s)  t = Transpose<perm=[0,2,1]>(b)  y = Conv<pads=[1,1]>(t, w) }"""
    models.save(text, s=[1, -1, 4], w=random(4, 4, 3))
    shapes, x = {"x": "2:5:20,4"}, random(7, 4)
    result, model = built(shapes=shapes)
    assert not result.repairs
    assert models.error(model(x)["y"], models.reference("model.onnx", x=x)["y"]) < 2e-3
    candidate = "m.engine" if model.is_engine else "model.onnx"
    assert trtsmith.verify("model.onnx", candidate, shapes=shapes).passed


def test_a_traced_batch_is_refused_with_advice_when_it_is_not_stated():
    models.save("(float[N,3,4] x) => (float[N,12] y) { y = Reshape(x, s) }", s=[2, 12])
    with pytest.raises(InputError, match="--batch"):
        trtsmith.export("model.onnx", "m.onnx", shapes={"x": "1:2:4,3,4"})


def test_a_manifest_states_a_batch_only_if_its_build_freed_one():
    for declared, batch, stated in (
        ("N", "1:2:4", None),
        (1, "1:2:4", (1, 2, 4)),
        (1, 3, (3,) * 3),
    ):
        trtsmith.build(models.mlp(batch=declared), "m.engine", batch=batch, exact_budget=0)
        manifest = Manifest.read(Path("m.engine"), sha256([Path("m.engine")]))
        assert recorded_batch(manifest) == stated


@pytest.mark.parametrize(("traced", "ways"), [(1, 1), (1, 2), (2, 1), (2, 2), (3, 2)])
def test_the_batch_axis_of_each_output_is_found(built, traced, ways):
    direction, state = ["forward", "bidirectional"][ways - 1], f"float[{ways},{traced},2]"
    models.save(
        f"""(float[{traced},2,4] x) => (float[2,{ways},{traced},2] y, {state} h, {state} c,
                float[{traced}] k) {{
            t = Transpose<perm=[1,0,2]>(x)  k = Neg(table)
            y, h, cell = LSTM<hidden_size=2, direction="{direction}">(t, w, r, , , zeros, zeros)
            c = Reshape(cell, state) }}""",
        w=random(ways, 8, 4), r=random(ways, 8, 2), zeros=np.zeros((ways, traced, 2)),
        table=random(traced), state=[ways, traced, 2],
    )  # fmt: skip
    x, model = random(6, 2, 4), built(batch="1:2:6")[1]
    parts = [models.reference("model.onnx", x=part) for part in np.split(x, 6 // traced)]
    outputs = model(x)
    for name, axis in {"y": 2, "h": 1, "c": 1}.items():
        assert models.error(outputs[name], np.concatenate([p[name] for p in parts], axis)) < 2e-3
    np.testing.assert_array_equal(outputs["k"], parts[0]["k"])
    assert trtsmith.verify("model.onnx", "given.onnx", batch="1:2:6").passed


@pytest.mark.parametrize(
    "step", ["Softmax<axis=0>(a)", "Squeeze(a, zero)", "Gather(a, zero)", "ReduceMax(a)"]
)
def test_a_node_that_mixes_or_loses_samples_is_named(step):
    text = f"(float[1,4] x) => (float[1,4] y) {{ a = Neg(x)  b = {step}  y = Add(b, x) }}"
    with pytest.raises(InputError, match=r"cannot be made dynamic: node 'b_node'"):
        trtsmith.export(models.save(text, zero=[0]), "m.onnx", batch="1:2:4")


SQUEEZE = """(float[N,T] x) => (float[N,T] y) {
    s = Shape(x)  n = Gather(s, second)  c = Equal(n, size)
    y = If(c) <then_branch = a() => (float[N] p) { p = Squeeze(x, second) },
               else_branch = b() => (float[N,T] q) { q = Neg(x) }> }"""


def test_a_branch_is_folded_only_if_the_whole_range_takes_it(built):
    models.save(SQUEEZE, second=[1], size=[1])
    result, model = built(shapes={"x": "1:2:4,2:4:9"})
    assert names(result) == ["fixed-branches"]
    np.testing.assert_array_equal(model(x := random(3, 7))["y"], -x)
    models.save(
        SQUEEZE.replace("Squeeze(x, second)", "Abs(x)").replace("[N] p", "[N,T] p"),
        second=[1],
        size=[8],
    )
    assert not trtsmith.export("model.onnx", "m.onnx", shapes={"x": "1,2:4:9"}).repairs


def test_a_branch_on_a_size_that_the_data_decides_is_kept():
    text = """(float[N] x) => (float[N] y) {
        z = NonZero(x)  n = Size(z)  c = Greater(n, none)
        y = If(c) <then_branch = a() => (float[N] p) { p = Neg(x) },
                   else_branch = b() => (float[N] q) { q = Exp(x) }> }"""
    trtsmith.export(models.save(text, none=0), "m.onnx", batch="1:2:4")
    assert models.reference("m.onnx", x=np.zeros(1, np.float32))["y"] == 1


def test_small_constants_are_not_blown_up():
    text = "(float[256,256] x) => (float[256,256] y) { e = Expand(k, s)  t = Tile(k, s)  y = Sum(x, e, t) }"
    source = models.save(text, k=random(1, 1), s=[256, 256])
    assert trtsmith.export(source, "m.onnx").size_bytes < 2000


def test_doubles_are_narrowed_also_in_functions_and_branches(built):
    model = models.proto("""(double[3] x, bool c) => (double[3] y) {
        y = If(c) <then_branch = a() => (double[3] p) { p = local.twice(x) },
                   else_branch = b() => (double[3] q) { q = Neg(x) }> }""")
    function = """<domain: "local", opset_import: ["" : 17]> twice (a) => (b) {
        k = Constant<value = double {2}>()  b = Mul(a, k) }"""
    model.functions.append(onnx.parser.parse_function(function))
    model.opset_import.add(domain="local", version=1)
    onnx.save(model, "model.onnx")
    result, runner = built()
    assert "becomes float32, also in 'x', 'y'" in result.repairs[0].description
    assert runner({"x": np.float64([1, 2, 3]), "c": True})["y"].tolist() == [2, 4, 6]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "uint32"])
def test_integers_are_carried_in_wider_ones_and_still_wrap_around(built, dtype):
    text = (
        f"({dtype}[2,2] x) => ({dtype}[2,2] y) {{ t = Transpose(x)  s = Add(t, x)  y = Sub(s, k) }}"
    )
    models.save(text, k=np.array(7, dtype))
    result, model = built()
    limits = np.iinfo(dtype)
    x = np.array([[limits.max, 1], [2, limits.min]], dtype)
    assert names(result) == ["integers"]
    assert model(x)["y"].tolist() == (x.T + x - np.array(7, dtype)).tolist()
    assert (result.inputs[0].dtype == "uint8") == (dtype == "uint8")


def test_pixels_that_are_transposed_before_their_cast(built):
    models.save(
        "(uint8[N,2,3] x) => (float[N,3,2] y) { t = Transpose<perm=[0,2,1]>(x)  y = Cast<to=1>(t) }"
    )
    x = np.arange(244, 256, dtype=np.uint8).reshape(2, 2, 3)
    np.testing.assert_array_equal(built(batch="1:2:4")[1](x)["y"], x.transpose(0, 2, 1))


def quantised_for_another_runtime(zero):
    text = """(float[32,32] x) => (float[32,32] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        w = DequantizeLinear(stored, s, middle)  b = DequantizeLinear(bias, t)  y = Gemm(d, w, b) }"""
    stored = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    bias = np.arange(32, dtype=np.int32) * 100
    return models.save(
        text, s=0.02, t=0.0004, z=zero, middle=np.uint8(128), stored=stored, bias=bias
    )


def test_foreign_quantisation_is_converted_where_that_is_exact(built):
    quantised_for_another_runtime(np.uint8(128))
    result, model = built()
    assert names(result) == ["foreign-quantisation"]
    x = random(32, 32)
    assert models.error(model(x)["y"], models.reference("model.onnx", x=x)["y"]) < 2e-3


@pytest.mark.parametrize("zero", [np.uint8(0), np.int8(5)])
def test_other_zero_points_are_lowered(built, zero):
    quantised_for_another_runtime(zero)
    result, model = built()
    assert names(result) == ["foreign-quantisation", "lowering", "lowering"]
    x = random(32, 32)
    assert models.error(model(x)["y"], models.reference("model.onnx", x=x)["y"]) < 2e-3


def test_one_number_added_to_a_convolution_of_one_axis_builds(built):
    models.save(
        """(float[1,8,T] x) => (float[1,8,T] y) {
            a = Conv(x, w)  s = Shape(a)  zeros = ConstantOfShape(s)  b = Add(a, zeros)  t = Tanh(b)
            c = Conv(t, w)  y = Sub(c, one) }""",
        w=random(8, 8, 1, scale=0.3),
        one=1.0,
    )
    result, model = built(shapes={"x": "1,8,4:8:16"})
    assert names(result) == ["uniform-offsets"]
    x = random(1, 8, 5)
    assert models.error(model(x)["y"], models.reference("model.onnx", x=x)["y"]) < 2e-3


def test_an_output_that_is_an_input_gets_its_own_name(built):
    models.save("(float[4] x) => (float[4] y, float[4] x) { y = Relu(x) }")
    outputs = built()[1](x := random(4))
    assert list(outputs) == ["y", "x_output"]
    np.testing.assert_array_equal(outputs["x_output"], x)


def test_bfloat16_inputs_and_outputs(built):
    models.save("(bfloat16[4] x) => (bfloat16[4] y) { y = Add(x, x) }")
    output = built()[1](np.float32([1, 2, 3, 4]))["y"]
    assert (output.dtype.name, output.tolist()) == ("bfloat16", [2, 4, 6, 8])


RESIZE = "(float[1,1,2,2] x, int64[4] size) => (float[1,1,H,W] y) { y = Resize(x, , , size) }"


def test_an_input_that_is_a_shape_takes_a_range_of_values(built):
    models.save(RESIZE)
    result, model = built(values={"size": "1,1,2:4:8,2:4:8"})
    assert [case.label for case in result.verification.cases][:4] == [
        "opt",
        "min",
        "max",
        "between",
    ]
    x = random(1, 1, 2, 2)
    for height, width in [(4, 8), (6, 2)] * 3:
        expected = x.repeat(height // 2, 2).repeat(width // 2, 3)
        np.testing.assert_array_equal(model({"x": x, "size": [1, 1, height, width]})["y"], expected)
    if model.is_engine:
        assert trtsmith.verify("model.onnx", "m.engine").passed
        with pytest.raises(InputError, match=r"'size' is \[1, 1, 9, 2\], but must lie"):
            model({"x": x, "size": [1, 1, 9, 2]})
        torch = pytest.importorskip("torch")
        on_gpu = {"x": torch.from_numpy(x).cuda(), "size": torch.tensor([1, 1, 2, 6]).cuda()}
        assert model(on_gpu)["y"].shape == (1, 1, 2, 6)


def test_a_shape_is_frozen_or_else_asked_for(built):
    models.save(RESIZE)
    result, model = built(values={"size": "1,1,6,4"})
    assert (names(result), model(random(1, 1, 2, 2))["y"].shape) == (
        ["frozen-inputs"],
        (1, 1, 6, 4),
    )
    with pytest.raises(trtsmith.TrtsmithError, match="--values"):
        built()


def test_empty_tensors(built):
    models.save(
        "(float[N,4] x) => (float[N,4] y, float s) { y = Relu(x)  s = ReduceSum<keepdims=0>(x) }"
    )
    outputs = built(batch="0:2:4")[1](np.zeros((0, 4), np.float32))
    assert (outputs["y"].shape, outputs["s"]) == ((0, 4), 0)


def test_a_minimum_that_is_not_above_a_reflection_is_refused():
    with pytest.raises(InputError, match=r"min.*p_node"):
        trtsmith.export(models.reflecting(), "m.onnx", shapes={"x": "1,3,2:8:16,8"})


@pytest.mark.gpu
def test_an_output_whose_size_depends_on_the_data():
    text = """(float[8] x) => (float[K] y) {
        m = ReduceMax<keepdims=0>(x)  c = Greater(m, one)
        y = If(c) <then_branch = a() => (float[8] p) { p = Neg(x) },
                   else_branch = b() => (float[16] q) { q = Concat<axis=0>(x, x) }> }"""
    high, low = np.full(8, 2, np.float32), np.full(8, 0.5, np.float32)
    try:
        trtsmith.build(models.save(text, one=1.0), "m.engine", precision="fp32", data=[high, low])
    except trtsmith.ExecutionError as error:
        assert "Use TensorRT proper" in str(error)
        pytest.skip("TensorRT-RTX cannot run it")
    torch = pytest.importorskip("torch")
    with trtsmith.load("m.engine") as engine:
        for place in (np.asarray, lambda array: torch.from_numpy(array).cuda()):
            results = [engine(place(x))["y"] for x in (high, low) * 3]
            assert [result.tolist() for result in results] == [[-2] * 8, [0.5] * 16] * 3


def test_samples_that_mix_only_at_large_values_are_refused_too():
    text = "(float[1,4] x) => (float[1,4] y) { m = ReduceMax(x)  c = Max(m, ten)  y = Div(x, c) }"
    with pytest.raises(InputError, match=r"'m_node' \(ReduceMax\) joins"):
        trtsmith.export(models.save(text, ten=10.0), "m.onnx", batch="1:2:4")
