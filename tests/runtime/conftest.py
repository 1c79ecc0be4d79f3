import sys

import models
import pytest
import stand_in_tensorrt
from stand_in_arrays import StandInLibrary
from stand_in_tensorrt import engines_in
from stand_ins import stand_in  # noqa: F401

from trtsmith.runtime import isolated, stalls


@pytest.fixture(scope="session")
def plan(tmp_path_factory):
    """`sum` and `difference` of two inputs: results are exact, so mix-ups cannot hide."""
    folder = tmp_path_factory.mktemp("plan")
    source = models.save(
        """(float[N,T] a, float[N,T] b) => (float[N,T] sum, float[N,T] difference) {
            sum = Add(a, b)  difference = Sub(a, b)
        }""",
        folder / "m.onnx",
    )
    shapes = {"a": "1:4:8,1:64:200000"}
    stand_in_tensorrt.build(source, folder / "m.engine", shapes=shapes, precision="fp32")
    return folder / "m.engine"


@pytest.fixture
def driver(stand_in):  # noqa: F811
    return stand_in.driver


@pytest.fixture(params=["torch", "cupy"])
def library(request, driver, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setitem(sys.modules, request.param, library := StandInLibrary(driver))
    return library


@pytest.fixture
def no_child(monkeypatch):
    class InThisProcess:
        def call(self, function, *arguments):
            return function(*arguments)

        def close(self):
            while isolated._held:
                isolated._close()

    engines_in(InThisProcess, monkeypatch)
    for log in (isolated.refit.log, stalls.log):
        monkeypatch.setattr(log, "disabled", False)
