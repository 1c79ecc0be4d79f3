"""Paddle's layers and files as sources."""

import os
import subprocess
import sys
from pathlib import Path

import models
import numpy as np
import pytest

import trtsmith
from trtsmith import InputError, ToleranceError

paddle = pytest.importorskip("paddle")
nn = paddle.nn
pytestmark = pytest.mark.frameworks

# Each of the last four layers has a float64 attribute, which paddle2onnx misreads.
FACTORY = """
from paddle import nn

def make():
    return nn.Sequential(
        nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.Dropout(0.5), nn.LeakyReLU(0.3),
        nn.Pad2D(1, value=1.5), nn.Upsample(scale_factor=2), nn.Softplus(),
    )
"""
AXES = "1:2:4,3,8:12:16,8:12:16"


def network():
    Path("nets.py").write_text(FACTORY)
    exec(FACTORY, found := {})
    paddle.seed(5)
    return found["make"]()


def assert_computes(path, layer, name):
    layer.eval()
    x = models.random(3, 3, 9, 15)
    (output,) = models.reference(path, **{name: x}).values()
    assert models.error(output, layer(paddle.to_tensor(x)).numpy()) < 1e-5


def save(layer, prefix):
    layer.eval()
    spec = paddle.static.InputSpec([None, 3, None, None], "float32", "image")
    paddle.jit.save(paddle.jit.to_static(layer, input_spec=[spec], full_graph=True), prefix)


def test_a_live_layer_is_built_and_left_as_it_was():
    layer = network()
    options = {"precision": "fp32", "save_onnx": "m.onnx", "targets": ["sm86"]}
    result = trtsmith.build(layer, "m.engine", shapes={"input": AXES}, **options)
    assert (result.exporter, result.reference.split()[0]) == ("paddle2onnx", "Paddle")
    assert all(each.training for each in layer.sublayers(include_self=True))
    assert_computes("m.onnx", layer, "input")


@pytest.mark.parametrize("given", ["saved", "saved/net", "saved/net.json"])
def test_a_saved_model_by_folder_prefix_or_file(cli, given):
    save(network(), "saved/net")
    cli("export", given, "-o", "m.onnx", f"--shape=image={AXES}", PIP_NO_INDEX="1")
    assert_computes("m.onnx", network(), "image")


def test_the_old_pdmodel_format():
    layer = network()[:-1]  # Paddle 3 cannot save Softplus in that format.
    paddle.save(layer.state_dict(), "w.pdparams")
    script = """import paddle, nets
layer = nets.make()[:-1]; layer.set_state_dict(paddle.load("w.pdparams")); layer.eval()
paddle.jit.save(layer, "old", [paddle.static.InputSpec([None, 3, None, None], name="image")])"""
    environment = os.environ | {"FLAGS_enable_pir_api": "0"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    trtsmith.export("old.pdmodel", "m.onnx", shapes={"image": AXES})
    assert_computes("m.onnx", layer, "image")


def test_a_factory_with_pdparams_is_exported_and_timed():
    paddle.save((layer := network()).state_dict(), "w.pdparams")
    options = {"weights": "w.pdparams", "shapes": {"input": AXES}}
    trtsmith.export("nets.py:make", "m.onnx", **options)
    assert_computes("m.onnx", layer, "input")
    rows = trtsmith.bench("nets.py:make", "m.onnx", seconds=0.02, batches=[2], **options).rows
    assert rows[0].ran_on.startswith("Paddle") and rows[1].error < 1e-5
    with pytest.raises(InputError, match=r"--weights w\.pdparams"):
        trtsmith.export("w.pdparams", "m.onnx")


def test_input_specs_give_names_and_types_and_results_may_be_a_dict():
    class Two(nn.Layer):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 4)

        def forward(self, a, b):
            return {"z": self.table(a) + b, "a": b * 2}

    specs = [paddle.static.InputSpec([None], "int64", "ids"), paddle.static.InputSpec([None, 4])]
    layer = paddle.jit.to_static(Two(), input_spec=specs, full_graph=True)
    result = trtsmith.export(layer, "m.onnx", batch="1:2:4")
    assert [(s.name, s.dtype) for s in result.inputs] == [("ids", "int64"), ("b", "float32")]
    outputs = models.reference("m.onnx", ids=np.array([3]), b=np.ones((1, 4), np.float32))
    assert list(outputs) == ["z", "a"]
    np.testing.assert_allclose(outputs["z"][0], layer.table.weight.numpy()[3] + 1, rtol=1e-6)


def test_a_layer_that_paddle2onnx_gets_wrong_exits_1_and_is_named(cli):
    layer = nn.Sequential(nn.Conv2D(3, 4, 3), nn.Hardtanh(-0.5, 0.7), nn.Conv2D(4, 4, 1))
    with pytest.raises(ToleranceError, match=r"'1' \(Hardtanh\)"):
        trtsmith.export(layer, "m.onnx", shapes={"input": AXES})
    save(layer, "saved/net")
    message = cli("build", "saved", "-o", "m.engine", f"--shape=image={AXES}", status=1).stderr
    assert "(hardtanh)" in message
    assert "The exporter is at fault, not TensorRT" in message


def test_a_saved_model_whose_input_feeds_scalar_operations():
    class Scales(nn.Layer):
        def forward(self, x):
            return x * 2, x + 1

    paddle.jit.save(Scales(), "saved/net", [paddle.static.InputSpec([1, 4], "float32", "x")])
    trtsmith.export("saved", "m.onnx")
    outputs = models.reference("m.onnx", x=np.full((1, 4), 3, np.float32))
    expected = paddle.jit.load("saved/net")(paddle.full((1, 4), 3.0))  # Saving loses the `+ 1`.
    assert [array.tolist() for array in outputs.values()] == [each.tolist() for each in expected]


def test_state_and_a_written_input_are_refused_by_name():
    class Summing(nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", paddle.zeros([2, 4]))

        def forward(self, x):
            self.total += x
            return self.total * 2

    class Writing(nn.Layer):
        def forward(self, x):
            x[0] = 1
            return x.sum(1)

    for layer, words in ((Summing(), "in 'total'"), (Writing(), "writes into input 'x'")):
        with pytest.raises(InputError, match=words):
            trtsmith.export(layer, "m.onnx", shapes={"x": "2,4"})
