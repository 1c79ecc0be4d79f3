"""What the runtime does for TensorRT proper, Jetson, PyCUDA and Numba."""

import ctypes
import shutil
from pathlib import Path
from types import SimpleNamespace

import models
import numpy as np
import pytest
import stand_in_tensorrt
from pairs import pair
from stand_in_arrays import StandInLibrary

import trtsmith
from trtsmith import InputError
from trtsmith.formats.planfile import PlanFile
from trtsmith.runtime import cuda, loaded_plan


class Interfaced:
    """Offers only what PyCUDA's and Numba's arrays do."""

    def __init__(self, array, address, **more):
        self.array, self.shape = array, array.shape
        described = {"shape": array.shape, "typestr": array.dtype.str, "data": (address, False)}
        self.__cuda_array_interface__ = described | more


def test_arrays_with_the_cuda_array_interface_stay_on_the_gpu(plan, stand_in):
    library, a, b = StandInLibrary(cuda.driver), models.random(2, 5), models.random(2, 5, seed=1)
    sent = library.send({"a": a, "b": b})
    inputs = {n: Interfaced(x, x.data.ptr, stream=library.stream) for n, x in sent.items()}
    with trtsmith.load(plan) as engine:
        told = (result := engine(inputs)["sum"]).__cuda_array_interface__
        found = cuda.driver.view(told["data"][0], told["shape"], np.dtype(told["typestr"]))
        assert (found == a + b).all()
        with pytest.raises(InputError, match="not contiguous"):
            engine(inputs | {"a": Interfaced(sent["a"], sent["a"].data.ptr, strides=(4, 8))})
    del result, found


@pytest.mark.gpu
def test_a_real_array_with_only_that_interface(plan):
    cupy = pytest.importorskip("cupy")
    a = cupy.asarray(models.random(2, 5))
    with trtsmith.load(plan) as engine:
        result = engine(dict.fromkeys("ab", Interfaced(a, a.data.ptr)))["sum"]
    assert (cupy.asarray(result) == 2 * a).all()


def test_a_plan_that_holds_code_loads_only_when_trusted(plan, stand_in, monkeypatch):
    shutil.copyfile(plan, copy := Path("m.engine"))
    PlanFile.read(plan).manifest.write(copy, builder={"version_compatible": True})
    with pytest.raises(InputError, match="set TRTSMITH_ALLOW_HOST_CODE=1"):
        trtsmith.load(copy)
    monkeypatch.setenv("TRTSMITH_ALLOW_HOST_CODE", "1")
    with trtsmith.load(copy) as engine:
        assert engine._plan._runtime.engine_host_code_allowed


def test_a_plan_of_tensorrt_proper_is_not_refused_on_a_field_of_rtx(plan):
    Path("m.engine").write_bytes(b"ftrt" + plan.read_bytes()[4:200])
    assert PlanFile.read(Path("m.engine")).flavour == "tensorrt"


@pytest.mark.parametrize(
    ("flavour", "built", "run"),
    [
        ("tensorrt", "DETAILED", "LAYER_NAMES_ONLY"),
        ("tensorrt", "NONE", "NONE"),  # It may not be raised.
        ("rtx", "DETAILED", "DETAILED"),
    ],
)
def test_tensorrt_proper_runs_without_detailed_markers(
    plan, stand_in, monkeypatch, flavour, built, run
):
    loaded_plan.load_tensorrt("rtx").flavour = flavour
    level = getattr(stand_in.ProfilingVerbosity, built)
    monkeypatch.setattr(stand_in_tensorrt.Engine, "profiling_verbosity", level)
    with trtsmith.load(plan) as engine:
        engine(pair())
        assert [context.nvtx_verbosity.name for context in stand_in.contexts] == [run]


def test_events_are_timed_on_a_driver_older_than_the_bindings(monkeypatch):
    def absent(*_):
        raise RuntimeError('Function "cuEventElapsedTime_v2" not found')

    def first_form(taken, start, stop):
        taken._obj.value = stop.value - start.value
        return 0

    older = SimpleNamespace(cuEventElapsedTime=absent, CUresult=cuda.driver.CUresult)
    monkeypatch.setattr(cuda, "driver", older)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuEventElapsedTime=first_form))
    assert cuda.seconds_between(100, 350) == 0.25
