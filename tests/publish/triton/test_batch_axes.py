from pathlib import Path

import models
import numpy as np
import onnx_ir as ir
import pytest

import trtsmith
from trtsmith.core.files import sha256
from trtsmith.formats.padding import need_name
from trtsmith.formats.planfile import PlanFile


@pytest.mark.parametrize("model", ["model.onnx", "m.engine"])
@pytest.mark.parametrize(("axes", "order", "largest"), [("N,3", "0,1", 4), ("3,N", "1,0", 0)])
def test_requests_are_batched_only_along_axis_0_of_every_output(model, axes, order, largest):
    nodes = f"y = Relu(x) z = Transpose<perm=[{order}]>(y)"
    models.save(f"(float[N,3] x) => (float[N,3] y, float[{axes}] z) {{ {nodes} }}")
    ranges = {"batch": "1:2:4"}
    if model == "m.engine":
        trtsmith.build("model.onnx", model, targets="sm86", exact_budget=0, **ranges)
        ranges = {}
    assert trtsmith.package(model, "repo", **ranges).max_batch_size == largest


def as_tensorrt_proper(path):
    """Give a plan the first bytes of TensorRT proper's, which is all that `package` reads."""
    manifest = PlanFile.read(path).manifest
    path.write_bytes(content := b"ftrt" + path.read_bytes()[4:])
    manifest.write(path, plan={"bytes": len(content), "sha256": sha256([path])})
    return path


def test_tritons_own_backend_gets_the_profiles_that_it_can_choose():
    built = trtsmith.build(models.mlp(), "m.engine", batch="1:2:4", targets="sm86")
    result = trtsmith.package(as_tensorrt_proper(built.path), "repo")
    config = Path("repo/m/config.pbtxt").read_text()
    assert result.backend == "tensorrt" and "ON_PROFILE_CHANGE" in config
    assert 'profile: ["0", "2", "3"]' in config  # The exact one at the optimum ties with the range.


def test_tritons_own_backend_gets_no_scalar():
    source = models.save("(float[2] x, float s) => (float[2] y) { y = Mul(x, s) }")
    built = trtsmith.build(source, "m.engine", targets="sm86")
    result = trtsmith.package(as_tensorrt_proper(built.path), "repo")
    assert result.backend == "python" and "cannot pass a scalar" in str(result.notes)


def test_tritons_own_backend_joins_no_more_than_fit_at_every_size():
    source = models.save("(float[N,L] x) => (float[N,L] y) { y = Relu(x) }")
    shapes = [{"x": "1:2:4,1:8:32"}, {"x": "1:16:16,1:8:8"}]
    built = trtsmith.build(source, "m.engine", shapes=shapes, targets="sm86", exact_budget=0)
    assert trtsmith.package(built.path, "ours").max_batch_size == 16  # It splits what is too large.
    assert trtsmith.package(as_tensorrt_proper(built.path), "repo").max_batch_size == 4


@pytest.mark.parametrize(("second", "largest"), [("3:8:16", 16), ("4:8:16", 0)])
def test_tritons_own_backend_joins_no_batch_between_two_ranges(second, largest):
    shapes = [{"x": "1:2:2,16"}, {"x": f"{second},16"}]
    built = trtsmith.build(models.mlp(), "m.engine", shapes=shapes, targets="sm86", exact_budget=0)
    result = trtsmith.package(as_tensorrt_proper(built.path), "repo")
    assert (result.backend, result.max_batch_size) == ("tensorrt", largest)


def detector():
    rows = np.concatenate([np.full((1, 4, 40), 16), np.full((1, 2, 40), 0.5)], 1)
    source = models.save(
        """(float[1,3,32,32] x) => (float[1,6,40] y) {
            m = ReduceMean<keepdims=0>(x)  y = Max(rows, m) }""",
        rows=rows.astype(np.float32),
    )
    return source, dict(decode="boxes", box_layout="yolov8", max_candidates=64)


def padded_already():
    source = models.save("(float[4] x) => (float[4] y, float n) { y = Neg(x)  n = ReduceMin<keepdims=0>(x) }")  # fmt: skip
    model = ir.load(source)
    model.graph.outputs[1].name = need_name("y_node", 1000)
    ir.save(model, source)
    return source, {}


@pytest.mark.parametrize("make", [detector, padded_already])
def test_tritons_own_backend_gets_no_plan_with_outputs_that_a_config_lacks(make):
    source, options = make()
    built = trtsmith.build(source, "m.engine", precision="fp32", targets="sm86", **options)
    result = trtsmith.package(as_tensorrt_proper(built.path), "repo")
    assert result.backend == "python" and "further outputs" in str(result.notes)
