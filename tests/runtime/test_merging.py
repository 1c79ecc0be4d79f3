"""Calls from many threads share batches, and each gets its own answer."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models
import numpy as np
import pytest
import stand_in_tensorrt

import trtsmith
from trtsmith.core.shapes import Range
from trtsmith.runtime.merging import Merger

PROFILES = [{"x": (Range(1, 4, 8), Range(1, 2, 3))}]


class Model:
    """`state` has the batch on axis 1. A negative input fails the whole call."""

    def __init__(self, **more):
        self.sizes, self.threads, self.more = [], set(), more

    def __call__(self, calls):
        x = np.concatenate([each["x"] for each in calls])
        self.sizes.append(len(x))
        self.threads.add(threading.current_thread())
        time.sleep(0.001)
        if (x < 0).any():
            raise trtsmith.InputError("negative")
        return {"y": 2 * x, "state": np.stack([x, x + 1]), **self.more}


def from_many_threads(merger, values):
    def call(value):
        x = np.full((1, 2 + abs(value) % 2), value)
        try:
            found = merger({"x": x})
        except trtsmith.InputError:
            return value < 0
        return np.array_equal(found["y"], 2 * x) and np.array_equal(found["state"], [x, x + 1])

    with ThreadPoolExecutor(32) as pool:
        return all(pool.map(call, values))


def test_each_caller_gets_its_own_rows_and_a_bad_one_fails_alone():
    merger = Merger(model := Model(), PROFILES)
    assert from_many_threads(merger, [-n if n % 97 == 96 else n for n in range(1500)])
    merger.close()
    assert set(model.sizes) == {1, 2, 4, 8} and len(model.sizes) < 1000


def test_a_lone_caller_runs_at_once_on_its_own_thread():
    merger = Merger(model := Model(), PROFILES)
    for _ in range(3):
        merger({"x": np.ones((1, 2))})
    assert model.sizes == [1, 1, 1] and model.threads == {threading.current_thread()}


def test_an_output_with_no_batch_axis_keeps_the_calls_apart():
    merger = Merger(model := Model(total=np.zeros(2)), PROFILES)
    assert from_many_threads(merger, range(200))
    merger.close()
    assert model.sizes.count(1) == 200


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_engine_merges_its_callers(on_gpu, request):
    source = models.save("(float[N,64] x) => (float[N,64] y) { y = Neg(x) }")
    (trtsmith.build if on_gpu else stand_in_tensorrt.build)(
        source,
        Path("m.engine"),
        batch="1:4:16",
        precision="fp32",
        exact_budget=0,
        store_samples="none",
    )
    if not on_gpu:
        request.getfixturevalue("stand_in")
    with trtsmith.load("m.engine") as engine, ThreadPoolExecutor(16) as pool:
        sizes, start = set(), engine._start
        engine._start = lambda inputs, turn: sizes.add(len(inputs["x"])) or start(inputs, turn)
        x = models.random(400, 1, 64)
        while len(sizes) < 3:
            assert np.array_equal([each["y"] for each in pool.map(engine, x)], -x)
