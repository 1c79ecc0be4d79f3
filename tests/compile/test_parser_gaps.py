"""Graphs follow the parser that they are aimed at."""

from pathlib import Path

import models
import numpy as np
import onnx
import pytest
from models import random

import trtsmith
from trtsmith import BuildError, InputError
from trtsmith.compile.parser_gaps import misread, wide_nodes
from trtsmith.graph.tidy import tidy


def aimed(text, version, opset=17, precision="fp32", **weights):
    source = models.save(text, opset=opset, **weights)
    result = trtsmith.export(
        source, "out.onnx", for_tensorrt=version, precision=precision, batch="1:2:4"
    )
    return result, onnx.load("out.onnx")


def attributes(model, operator):
    return {a.name for node in model.graph.node if node.op_type == operator for a in node.attribute}


SAMPLING = '(float[N,2,4,4] x, float[N,3,3,2] g) => (float[N,2,3,3] y) {{ y = GridSample<mode="{}">(x, g) }}'


def test_no_graph_has_the_defaults_that_old_parsers_misread():
    _, model = aimed(SAMPLING.format("bilinear"), None, precision="bf16")
    assert model.opset_import[0].version >= 20 and "mode" not in attributes(model, "GridSample")
    text = '(float[N,4] x) => (float[N,4] y) { y = ScatterND<reduction="none">(x, at, new) }'
    assert not attributes(aimed(text, None, at=[[0]], new=random(1, 4))[1], "ScatterND")


def test_a_cubic_that_would_be_sampled_as_nearest_is_refused():
    assert misread(tidy(models.graph(SAMPLING.format("cubic"), 20)), (10, 3))
    with pytest.raises(BuildError, match=r"TensorRT 10\.3 cannot take.*GridSample"):
        aimed(SAMPLING.format("cubic"), "10.3", 20)


@pytest.mark.parametrize(("version", "kind"), [("10.3", np.float32), ("10.8", np.int64)])
def test_an_integer_exponent_is_cast_only_for_those_that_need_it(version, kind):
    _, model = aimed("(float[N,4] x) => (float[N,4] y) { y = Pow(x, three) }", version, three=3)
    assert [onnx.numpy_helper.to_array(each).dtype for each in model.graph.initializer] == [kind]


@pytest.mark.parametrize(("version", "kept"), [("8.5", False), ("8.6", True)])
def test_tensorrt_8_gets_its_opset_and_its_operators(version, kept):
    text = "(float[N,8] x) => (float[N,8] y) { y = LayerNormalization(x, gain) }"
    result, model = aimed(text, version, precision="fp16", gain=random(8))
    assert max(each.version for each in model.opset_import) <= 17
    assert any(node.op_type == "LayerNormalization" for node in model.graph.node) == kept
    assert "--fp16 --minShapes=x:1x8 --optShapes=x:2x8 --maxShapes=x:4x8" in result.notes[-1]


def test_nodes_that_get_fp32_constants_stay_wide():
    text = "(float[N,8] x) => (float[N,8] y) { a = Gemm<alpha=0.5>(x, w)  y = Gemm(a, w) }"
    result, _ = aimed(text, "10.3", precision="fp16", w=random(8, 8))
    assert [each.node for each in result.mix.kept_wide] == ["a_node"]
    assert "--stronglyTyped" in result.notes[-1]
    graph = models.graph(
        """(float[5,1,2] x, float[1,1,3] h) => (float[5,1,1,3] a, float[5,1,1,3] b, float[5,1,2] n) {
            a = LSTM<hidden_size=3>(x, w, r)  b = LSTM<hidden_size=3>(x, w, r, , , h, h)
            n = InstanceNormalization(x, one, one) }""",
        w=random(1, 12, 2), r=random(1, 12, 3), one=random(1),
    )  # fmt: skip
    assert set(wide_nodes(graph, (10, 3), "fp16")) == {"a_node"}
    assert set(wide_nodes(graph, (10, 3), "bf16")) == {"a_node", "n_node"}
    assert not wide_nodes(graph, (11, 0), "bf16") and not wide_nodes(graph, None, "bf16")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"for_tensorrt": "8.2"}, "from 8.5 on"), ({"for_tensorrt": "new"}, "from 8.5 on"),
     ({"for_tensorrt": "8.6", "precision": "bf16"}, "later opset")],
)  # fmt: skip
def test_what_a_version_cannot_have_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        trtsmith.export(models.mlp(), "out.onnx", batch=2, **options)
    assert not Path("out.onnx").exists()


def test_a_precision_that_would_raise_the_opset_again_is_refused():
    text = "(float[N,8] x) => (float[N,8] y) { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(d, w) }"
    with pytest.raises(BuildError, match="Export it in fp32"):
        aimed(text, "8.6", 13, "fp16", s=0.05, z=np.int8(0), w=random(8, 8))
