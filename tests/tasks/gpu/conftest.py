import models
import pytest
import stand_in_tensorrt
from stand_ins import stand_in  # noqa: F401

import trtsmith


@pytest.fixture(scope="session")
def plans(tmp_path_factory):
    """One negates its input, so that every pixel shows. The other gives each channel's mean."""
    folder = tmp_path_factory.mktemp("plans")
    graphs = {
        "same": "(float[N,3,24,32] x) => (float[N,3,24,32] y) { y = Neg(x) }",
        "mean": "(float[N,3,24,32] x) => (float[N,3,1,1] y) { y = GlobalAveragePool(x) }",
    }
    for name, graph in graphs.items():
        source = models.save(graph, folder / f"{name}.onnx")
        stand_in_tensorrt.build(
            source, folder / f"{name}.engine", batch="1:4:8", precision="fp32", exact_budget=0
        )
    return folder


@pytest.fixture(params=["stand-in", pytest.param("GPU", marks=pytest.mark.gpu)])
def machine(request, plans):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    return request.param


@pytest.fixture
def engine(machine, plans):
    with trtsmith.load(plans / "same.engine") as loaded:
        yield loaded
