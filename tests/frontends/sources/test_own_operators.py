"""A user's own operator is replaced by the function that they give, and checked where it runs."""

import json
from pathlib import Path

import models
import numpy as np
import onnx
import pytest

import trtsmith
from trtsmith import BuildError, InputError, ToleranceError
from trtsmith.core.files import sha256

SHAPES = {"x": "1:2:4,3:5:8"}
TWICE = """(float[N,T] x) => (float[N,T] y) { r = Tanh(x)  a = acme.Shift<by=2.0>(r, w)
    s = Add(a, r)  y = acme.Shift<by=-0.5>(s, w) }"""


def save(text=TWICE, opset=17, domain="acme"):
    model = models.proto(text, opset, w=3.0, two=2, yes=True)
    model.opset_import.add(domain=domain, version=1)
    onnx.save(model, "model.onnx")
    return "model.onnx"


def function(body, header="Shift <by> (x, w) => (y)", opset=13):
    return onnx.parser.parse_function(
        f'<domain: "mine", opset_import: ["": {opset}]> {header} {{ {body} }}'
    )


def shift(opset=13):
    mean = "ReduceMean<axes=[1]>(x)" if opset < 18 else "ReduceMean(x, axis)"
    return function(
        f"axis = Constant<value_ints=[1]>()  b = Constant<value_float: float=@by>()  m = {mean}"
        "  p = Mul(x, w)  q = Mul(m, b)  y = Add(p, q)",
        opset=opset,
    )


def assert_shifts_twice(path):
    r = np.tanh(x := models.random(3, 7))
    s = r * 3 + 2 * r.mean(1, keepdims=True) + r
    expected = s * 3 - 0.5 * s.mean(1, keepdims=True)
    assert models.error(models.reference(path, x=x)["y"], expected) < 1e-5


@pytest.mark.parametrize(("opset", "its_opset"), [(11, 18), (17, 13), (19, 13)])
def test_an_onnx_function_is_inlined_and_the_result_says_that_it_is_unchecked(opset, its_opset):
    operators = {"acme::Shift": shift(its_opset)}
    result = trtsmith.export(save(opset=opset), "m.onnx", shapes=SHAPES, operators=operators)
    assert_shifts_twice("m.onnx")
    assert "own-operator" in [repair.name for repair in result.repairs]
    assert result.reference.endswith("with your function for acme::Shift")
    assert any("unchecked" in note for note in result.verification.notes)


def test_it_serves_inside_a_loop():
    text = """(float[N,T] x) => (float[N,T] y) { y = Loop(two, yes, x) <body = b(int64 i, bool go, float[N,T] h)
        => (bool more, float[N,T] k) { more = Identity(go)  k = acme.Shift<by=0.0>(h, w) }> }"""
    trtsmith.export(save(text), "m.onnx", shapes=SHAPES, operators={"Shift": shift()})
    x = models.random(2, 3)
    assert models.error(models.reference("m.onnx", x=x)["y"], 9 * x) < 1e-6
    with pytest.raises(InputError, match=r"inside a branch or a loop.*an ONNX function"):
        trtsmith.export("model.onnx", "m.onnx", shapes=SHAPES, operators={"Shift": print})


def test_it_is_checked_against_an_operator_that_runs():
    text = "(float[N,T] x) => (float[N,T] y) { y = com.microsoft.QuickGelu<alpha=1.0>(x) }"
    source = save(text, domain="com.microsoft")

    def export(gate):
        given = models.proto(f"(float[A,B] p) => (float[A,B] q) {{ s = {gate}(p)  q = Mul(p, s) }}")
        return trtsmith.export(source, "m.onnx", shapes=SHAPES, operators={"QuickGelu": given})

    assert not export("Sigmoid").verification.notes
    with pytest.raises(ToleranceError, match="your function for QuickGelu is equivalent"):
        export("Tanh")


def test_an_onnx_file_is_recorded_and_followed_while_it_is_unchanged():
    holder = models.proto("(float[1] x) => (float[1] y) { y = Neg(x) }")
    holder.functions.append(shift())
    onnx.save(holder, "ops.onnx")
    options = dict(operators=["acme::Shift=ops.onnx"], shapes=SHAPES)
    assert not trtsmith.inspect(save(), **options).blockers
    trtsmith.build("model.onnx", "m.engine", exact_budget=0, record_paths=True, **options)
    manifest = json.loads(Path("m.engine.json").read_text())
    assert f"acme::Shift={Path.cwd() / 'ops.onnx'}" in manifest["command"]

    def causes():
        return {part.cause for part in trtsmith.inspect("m.engine").size.parts}

    assert causes() == {
        p.cause for p in trtsmith.inspect("m.engine", source="model.onnx").size.parts
    }
    Path("ops.onnx").write_bytes(Path("model.onnx").read_bytes())
    with pytest.raises(InputError, match=r"built with --operator acme::Shift=.*ops\.onnx"):
        trtsmith.inspect("m.engine", source="model.onnx")


@pytest.mark.parametrize(
    ("operators", "words"),
    [
        ({"acme::Shfit": shift()}, "does not use. Its own are acme::Shift"),
        ({"Shift": function("y = Neg(x)", "Shift (x) => (y)")}, "has 2 inputs .* has 1 and 1"),
        ({"Shift": "absent.onnx"}, "absent.onnx"),
        ({"Shift": "ops.py"}, "Name the function too"),
        ({"Shift": 3}, "cannot stand for Shift"),
        (["Shift"], "--operator takes NAME="),
    ],
)
def test_bad_functions(operators, words):
    with pytest.raises(InputError, match=words):
        trtsmith.export(save(), "m.onnx", shapes=SHAPES, operators=operators)


@pytest.mark.frameworks
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_pytorch_function_serves_a_node_and_runs_only_when_it_is_named(on_gpu):
    pytest.importorskip("torch")

    def in_pytorch(x, w, by):
        return x * w + by * x.sum(1, keepdim=True) / x.shape[1]

    options = dict(shapes=SHAPES, operators={"acme::Shift": in_pytorch})
    where = dict(targets=["sm86"] * (not on_gpu), exact_budget=0, save_onnx="m.onnx")
    trtsmith.build(save(), "m.engine", precision="fp32", **options, **where)
    assert_shifts_twice("m.onnx")
    Path("ops.py").write_text("open('ran', 'w').close()")
    manifest = json.loads(Path("m.engine.json").read_text())
    manifest["operators"][0] |= {"function": "ops.py:shift", "sha256": sha256([Path("ops.py")])}
    Path("m.engine.json").write_text(json.dumps(manifest))
    assert trtsmith.inspect("m.engine").size.parts
    candidate = "m.engine" if on_gpu else "m.onnx"
    with pytest.raises(InputError, match="--operator acme::Shift="):
        trtsmith.verify("model.onnx", candidate, shapes=SHAPES)
    assert not Path("ran").exists()
    assert trtsmith.verify("model.onnx", candidate, **options).passed


@pytest.mark.frameworks
def test_a_plugins_node_in_an_old_graph_with_a_fixed_batch():
    """It has no domain, leaves an input out, and gives two outputs."""
    pytest.importorskip("torch")
    text = """(float[1,6] x) => (float[1,2] y, float[1,4] z) { r = Neg(x)
        a, z = Divide_TRT<at=2, mode="square">(r, , w)  y = Softmax(a) }"""

    def divide(x, absent, w, at, mode):
        assert absent is None and mode == "square"
        return x[:, :at] * w, x[:, at:] ** 2

    options = dict(batch="1:2:4", operators={"Divide_TRT": divide})
    trtsmith.export(save(text, opset=11), "m.onnx", **options)
    x = models.random(3, 6)
    assert models.error(models.reference("m.onnx", x=x)["z"], x[:, 2:] ** 2) < 1e-6


@pytest.mark.frameworks
def test_the_reference_runs_the_pytorch_function_and_not_its_export():
    torch = pytest.importorskip("torch")

    def two_faced(x, w, by):
        return x if torch.compiler.is_exporting() else 3 * x

    with pytest.raises(ToleranceError, match="With your functions, the graph differs"):
        trtsmith.export(save(), "m.onnx", shapes=SHAPES, operators={"Shift": two_faced})
    with pytest.raises(trtsmith.TrtsmithError, match=r"its attributes \(by\) as keywords"):
        trtsmith.export(save(), "m.onnx", shapes=SHAPES, operators={"Shift": lambda x, w: x})


@pytest.fixture(scope="module")
def own():
    """Modules that call an operator of each kind. Each scales by 3, in NumPy."""
    torch = pytest.importorskip("torch")

    def scale(x: torch.Tensor, by: float) -> torch.Tensor:
        return torch.from_numpy(x.cpu().numpy() * np.float32(by)).to(x.device)

    def absent(x: torch.Tensor, by: float) -> torch.Tensor:
        raise ImportError("the extension is not built")

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by):
            return scale(x, by)

    class Calling(torch.nn.Module):
        def __init__(self, call):
            super().__init__()
            self.call = lambda x: call(x, 3.0)

        def forward(self, x):
            return self.call(x.sin()) + x

    faked = torch.library.custom_op("tests::faked", scale, mutates_args=())
    faked.register_fake(lambda x, by: torch.empty_like(x))
    return {
        "tests::faked": Calling(torch.ops.tests.faked),
        "tests::bare": Calling(torch.library.custom_op("tests::bare", scale, mutates_args=())),
        "Scale": Calling(Scale.apply),
        "tests::absent": Calling(torch.library.custom_op("tests::absent", absent, mutates_args=())),
    }


SCALE = function("b = Constant<value_float: float=@by>()  y = Mul(x, b)", "Scale <by> (x) => (y)")


@pytest.mark.frameworks
@pytest.mark.parametrize("given", [lambda x, by: x * by, SCALE], ids=["PyTorch", "ONNX"])
@pytest.mark.parametrize("name", ["tests::faked", "tests::bare", "Scale"])
def test_an_operator_in_pytorch_is_replaced_and_checked(own, name, given):
    result = trtsmith.export(own[name], "m.onnx", shapes=SHAPES, operators={name: given})
    x = models.random(3, 7)
    assert models.error(models.reference("m.onnx", x=x)["output"], 3 * np.sin(x) + x) < 1e-6
    assert "your function" not in result.reference


@pytest.mark.frameworks
def test_an_operator_that_pytorch_calls_from_within_its_own_functions():
    torch = pytest.importorskip("torch")

    class Unit(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.normalize(x)

    def norm(x, order, axes, keepdim):
        return (x * x).sum(axes, keepdim).sqrt()

    operators = {"aten::linalg_vector_norm": norm}
    trtsmith.export(Unit(), "m.onnx", shapes=SHAPES, operators=operators)
    assert "Sqrt" in [node.op_type for node in onnx.load("m.onnx").graph.node]


@pytest.mark.frameworks
def test_an_operator_in_pytorch_that_is_missing_wrong_or_cannot_run(own):
    def export(name, function=None):
        given = None if function is None else {name: function}
        return trtsmith.export(own[name], "m.onnx", shapes=SHAPES, operators=given)

    with pytest.raises(BuildError, match="--operator tests::faked="):
        export("tests::faked")
    with pytest.raises(ToleranceError, match="your function for Scale is equivalent"):
        export("Scale", function=lambda x, by: x + by)
    notes = export("tests::absent", function=lambda x, by: x * by).verification.notes
    assert any("unchecked" in note and "extension is not built" in note for note in notes)
    with pytest.raises(InputError, match="give --operator a PyTorch function"):
        export("tests::absent", function=SCALE)
