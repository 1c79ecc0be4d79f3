"""The fixture that puts the stand-ins in place."""

import functools
import gc
import sys

import pytest
import stand_in_tensorrt
from stand_in_driver import StandInDriver

from trtsmith.runtime import cuda, engine, loaded_plan, memory
from trtsmith.runtime.tensorrt.flavour import TensorRT
from trtsmith.tasks.gpu import fitting, nvcuvid, nvdec  # noqa: F401  Their driver is replaced too.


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
    monkeypatch.setattr(engine, "primary_context", context := functools.cache(cuda.Context))
    monkeypatch.setattr(memory, "primary_context", context)
    for module in (engine, loaded_plan):
        monkeypatch.setattr(module, "load_tensorrt", lambda _: trt)
    monkeypatch.setattr(nvcuvid, "is_present", lambda: False)
    monkeypatch.setenv("TRTSMITH_CACHE", str(tmp_path / "cache"))
    yield api
    if driver.leaks() or api.contexts:
        gc.collect()
    assert not driver.faults
    assert (driver.leaks(), len(api.contexts), driver.captures) == ({}, 0, {})
