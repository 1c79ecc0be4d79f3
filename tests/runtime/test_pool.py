"""Which process gets which call. The processes themselves need a GPU."""

from pathlib import Path

import models
import numpy as np
import pytest
from judging import Spoilt, recorded

import trtsmith
from trtsmith.core.shapes import parse_profiles
from trtsmith.core.tensors import TensorSpec
from trtsmith.runtime import pool
from trtsmith.runtime.isolated import Memory
from trtsmith.runtime.onnxruntime.runner import open_onnx
from trtsmith.verification import reference

GIB = 1 << 30


class Process:
    inputs = outputs = (TensorSpec("x", "float32", (None,)),)
    profiles = parse_profiles([{"x": "1:4:20"}, {"x": "4"}, {"x": "20"}])
    precision, device, _manifest, _files = "fp32", "none", None, ()

    def __init__(self, path, plugins, processes, borrowed):
        self.sizes = []

    def memory(self):
        return Memory(scratch=GIB, free=self.free)

    def __call__(self, inputs):
        self.sizes.append(len(inputs))


@pytest.mark.parametrize(
    ("free", "expected"),
    [
        (80 * GIB, [[4, 4], [20], [1, 2, 2], [3, 5]]),
        (4 * GIB, [[4, 4, 1, 2, 3, 2, 5], [20]]),
        (1 * GIB, [[4, 20, 4, 1, 2, 3, 2, 5]]),
    ],
)
def test_shapes_and_profiles_stay_with_a_process_as_memory_allows(monkeypatch, free, expected):
    monkeypatch.setattr(pool, "IsolatedEngine", Process)
    monkeypatch.setattr(Process, "free", free, raising=False)
    monkeypatch.setattr(pool, "room_for", lambda _: 16)
    (plan := Path("m.engine")).write_bytes(b"plan")
    engines = pool.EnginePool(plan, (), 1000)
    for size in (4, 20, 4, 1, 2, 3, 2, 5):
        engines(np.zeros(size, np.float32))
    assert [member.engine.sizes for member in engines._members] == expected
    assert len(expected) == min(pool.processes_for(exact_profiles=2, shapes=6), engines.room)


def test_a_check_starts_every_shape_before_it_repeats_one(monkeypatch):
    path = models.save("(float[N,6] x) => (float[N,6] y) { y = Softmax(x) }")
    recording, sizes = recorded(path, batch="1:2:4", data=models.random(32, 6)), []
    recording = recording.only(sorted(recording.cases, key=lambda case: case.size))
    runner = Spoilt(open_onnx(path, "cpu"), lambda inputs, _: sizes.append(len(inputs["x"])))
    in_order, runner._side_by_side = recording.check(runner, 1e-2), 2
    count = len(set(sizes))
    assert len(set(sizes[:count])) < count
    sizes.clear()
    monkeypatch.setattr(reference, "side_by_side", lambda work, items, _: list(map(work, items)))
    assert recording.check(runner, 1e-2).cases == in_order.cases
    assert len(set(sizes[:count])) == count


@pytest.mark.gpu
def test_a_build_leaves_the_kernels_of_each_profile_in_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRTSMITH_CACHE", str(tmp_path / "cache"))
    result = trtsmith.build(models.residual_cnn(), "m.engine", batch="1:4:8")
    assert result.verification.engine_executed
    if "RTX" in result.tensorrt:
        assert len(list((tmp_path / "cache/kernels").glob("*.bin"))) == 1 + len(
            result.exact_profiles
        )
