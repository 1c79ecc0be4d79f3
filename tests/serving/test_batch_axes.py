import models
import pytest

import trtsmith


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
