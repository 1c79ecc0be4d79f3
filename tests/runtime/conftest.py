import functools
import gc
import sys

import models
import pytest
import stand_in_tensorrt
from stand_in_arrays import StandInLibrary
from stand_in_driver import StandInDriver
from stand_in_tensorrt import engines_in

from trtsmith.runtime import cuda, engine, isolated, loaded_plan, stalls
from trtsmith.runtime.tensorrt.flavour import TensorRT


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
def stand_in(monkeypatch, tmp_path):
    """Load engines on the stand-ins, and fail the test if they saw misuse or a leak."""
    if cuda.find_gpu():
        gc.collect()  # The real driver's memory has to go back to the real driver.
    api = stand_in_tensorrt.StandInTensorRT(driver := StandInDriver())
    real, trt = cuda.driver, TensorRT("rtx", api)
    for name, module in list(sys.modules.items()):
        if name.startswith("trtsmith.") and vars(module).get("driver") is real:
            monkeypatch.setattr(module, "driver", driver)
    monkeypatch.setattr(cuda, "_start_driver", cuda._start_driver.__wrapped__)
    monkeypatch.setattr(engine, "primary_context", functools.cache(cuda.Context))
    for module in (engine, loaded_plan):
        monkeypatch.setattr(module, "load_tensorrt", lambda _: trt)
    monkeypatch.setenv("TRTSMITH_CACHE", str(tmp_path / "cache"))
    yield api
    if driver.leaks() or api.contexts:
        gc.collect()
    assert not driver.faults
    assert (driver.leaks(), len(api.contexts), driver.captures) == ({}, 0, {})


@pytest.fixture
def driver(stand_in):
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
