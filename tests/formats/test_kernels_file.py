"""The kernels that are stored beside a plan."""

import shutil
from pathlib import Path

import models
import numpy as np
import pytest

import trtsmith
from trtsmith.formats.kernels_file import Owner, ShippedKernels
from trtsmith.runtime import loaded_plan, stalls

PLAN = Path(__file__).parents[1] / "fixtures/kernels-1.engine"


def test_stored_kernels_of_version_1_open():
    shipped = ShippedKernels(PLAN, Owner("ab" * 32, "1.7.1.116", "NVIDIA H100 80GB HBM3"))
    assert list(map(shipped.read, range(3))) == [b"of profile 0", None, b"of profile 2"]


@pytest.mark.gpu
def test_a_machine_with_no_cache_compiles_nothing_and_answers_alike(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("TRTSMITH_CACHE", str(cache := tmp_path / "cache"))
    ranges = {"x": "1:4:8,3,16,16"}
    result = trtsmith.build(models.residual_cnn(), "m.engine", shapes=ranges, sizes="6,3,16,16")
    if "RTX" not in result.tensorrt:
        pytest.skip("only TensorRT-RTX compiles kernels where it runs")
    monkeypatch.setattr(loaded_plan, "_COMPILE_SECONDS", 0)  # Any cache that grows is told of.

    def first_run():
        shutil.rmtree(cache, ignore_errors=True)
        caplog.clear()
        with trtsmith.load("m.engine", sizes=()) as engine:
            found = [engine(models.random(n, 3, 16, 16))["y"] for n in (4, 1, 8, 6)]
        return found, [record.name for record in caplog.records]

    shipped, warnings = first_run()
    assert not warnings
    Path("m.engine.kernels").unlink()
    fresh, warnings = first_run()
    assert warnings == [stalls.log.name]
    for ours, theirs in zip(shipped, fresh, strict=True):
        np.testing.assert_array_equal(ours, theirs)
