"""A refusal names only steps that can be followed."""

import contextlib

import models
import numpy as np
import onnx
import pytest

import trtsmith
from trtsmith import BuildError, InputError
from trtsmith.compile.advice import REPLACE, advice_on
from trtsmith.graph.tidy import tidy
from trtsmith.runtime.onnxruntime.runner import OnnxRunner


def save(text, **weights):
    model = models.proto(text, **weights)
    model.opset_import.add(domain="acme", version=1)
    onnx.save(model, "model.onnx")
    return "model.onnx"


def test_a_cut_is_offered_only_at_data_that_tensorrt_can_compute():
    source = save("""(float[N,4] x) => (float[N,4] y) {
        r = Relu(x)  size = Shape(r)  a = acme.First(r, size)  n = Neg(a)  y = acme.Second(n) }""")
    first, second = trtsmith.inspect(source).blockers
    assert first.advice.endswith(
        "--operator acme::First=FILE.py:FUNCTION. To stop before it: --cut-at r"
    )
    assert "acme::Second=" in second.advice and "--cut-at" not in second.advice


@pytest.mark.frameworks
def test_no_cut_is_offered_in_a_pytorch_model():
    torch = pytest.importorskip("torch")

    class Best(torch.nn.Module):
        def forward(self, x):
            return x.relu().topk(4000)[0]

    with pytest.raises(BuildError, match=r"Lower K in the model\.$"):
        trtsmith.build(Best(), "m.engine", shapes={"x": "1,5000"})


@pytest.mark.parametrize(
    ("kind", "advice"),
    [("float", REPLACE), ("int8", "Cast its int8 operands to int32 in the model.")],
)
def test_a_cast_is_advised_only_from_an_unusual_type(kind, advice):
    model = tidy(models.graph(f"({kind}[4] x) => ({kind}[4] y) {{ y = Neg(x) }}"))
    assert advice_on("Unsupported input type.", model.graph[0], model) == advice


@pytest.mark.parametrize(
    ("axes", "words"),
    [("Abs(given)", "--values given=..."), ("Shape(x)", "one size"), ("ArgMax(x)", REPLACE)],
)
def test_freezing_is_advised_only_for_a_small_input(axes, words):
    text = f"(float[N] x, int64[1] given) => (float[] y) {{ a = {axes}  y = ReduceSum(x, a) }}"
    model = tidy(models.graph(text))
    assert words in advice_on("Axes must be an initializer.", model.graph[-1], model)


def test_an_invalid_graph_is_not_blamed_on_onnx_runtime():
    text = "(float[4] x, int64[4] i) => (float[4] y) { y = Add(x, i) }"
    with pytest.raises(InputError, match=r"graph that trtsmith made.*fault of trtsmith"):
        OnnxRunner(models.graph(text), literal=True)
    for use in (trtsmith.load, lambda path: trtsmith.export(path, "m.onnx")):
        with pytest.raises(InputError, match=r"is invalid\. Export it again") as refusal:
            use(models.save(text))
        assert "onnxruntime" not in str(refusal.value)


@pytest.mark.parametrize(
    "node",
    [
        "n = RandomNormal<shape=[4]>()",
        "n = acme.Clock()",
        "e = SequenceEmpty()  s = SequenceInsert(e, x, place)  n = SequenceAt(s, place)",
        "o = Optional<type=float[4]>()  has = OptionalHasElement(o)  n = Cast<to=1>(has)",
    ],
)
def test_a_node_with_no_inputs_builds_or_is_named(node):
    source = save(f"(float[4] x, int64 place) => (float[4] y) {{ {node}  y = Add(x, n) }}")
    blockers = trtsmith.inspect(source).blockers
    data = {"x": models.random(4), "place": np.array(0)}
    with (
        pytest.raises(BuildError, match=blockers[0].node) if blockers else contextlib.nullcontext()
    ):
        trtsmith.build(source, "m.engine", allow_random=True, data=data, targets=["sm86"])
