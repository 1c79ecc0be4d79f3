import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from lowering import assert_builds, assert_executes, one_node, run
from models import proto, random

from trtsmith.graph.tidy import tidy
from trtsmith.passes.repairs import repaired

FLOATS = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]


def cast_when_repaired(x, name, **attributes):
    model, feeds = one_node(
        "Cast", {"x": x}, outputs=[name], opset=21, to=ir.DataType[name], **attributes
    )
    graph, (_,) = repaired(tidy(ir.from_proto(model)), ())
    return run(ir.to_proto(graph), feeds)[0]


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", FLOATS)
def test_a_cast_to_a_small_float_rounds_alike(name, saturate):
    dtype = ir.DataType[name].numpy()
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)  # Has every tie.
    with np.errstate(all="ignore"):
        x = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, np.inf)])
        most = float(ml_dtypes.finfo(dtype).max)
        expected = (np.clip(x, -most, most) if saturate else x).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(cast_when_repaired(x, name, saturate=saturate), expected)


@pytest.mark.parametrize("name", ["INT4", "UINT4"])
def test_a_cast_to_four_bits_wraps_around(name):
    x = np.arange(-40, 40, dtype=np.int32)
    expected = x.astype(ir.DataType[name].numpy()).astype(np.int32)
    np.testing.assert_array_equal(cast_when_repaired(x, name), expected)


def test_a_cast_like_another_tensor_keeps_its_settings():
    inputs = {"x": np.float32([1.1, 1e6]), "like": np.zeros(1, ml_dtypes.float8_e5m2)}
    model, feeds = one_node(
        "CastLike", inputs, ["like"], outputs=["FLOAT8E5M2"], opset=21, saturate=0
    )
    graph = repaired(tidy(ir.from_proto(model)), ())[0]
    assert run(ir.to_proto(graph), feeds)[0].tolist() == [1, np.inf]


def through(name):
    text = f"(float[4,8] x) => (float[4,8] y) {{ q = Cast<to={int(ir.DataType[name])}>(x)  y = Cast<to=1>(q) }}"
    return proto(text, 21), {"x": random(4, 8, scale=30)}


def test_rounding_to_fp8_builds_and_stays_wide():
    result = assert_builds(*through("FLOAT8E5M2FNUZ"))
    assert [each.name for each in result.repairs] == ["small-floats"]
    assert result.verification.error == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", FLOATS)
def test_its_engine_rounds_alike(name):
    assert_executes(*through(name), tolerance=0)
