"""Which shapes run while the whole plan builds. Only the last test executes engines."""

import contextlib
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import models
import numpy as np
import pytest

import trtsmith
from trtsmith.compile.exact_profiles import BudgetedPlan
from trtsmith.compile.plan import Plan
from trtsmith.core.shapes import parse_profiles
from trtsmith.core.threads import raise_if_stopped
from trtsmith.errors import BuildError, ExecutionError
from trtsmith.optimize import early_kernels
from trtsmith.runtime import pool
from trtsmith.runtime.isolated import Memory

PROFILES = parse_profiles([{"x": "1:4:20"}, {"x": "4"}, {"x": "20"}])
CASES = [SimpleNamespace(shapes={"x": (n,)}, inputs=n) for n in (4, 20, 4, 1, 2, 3)]


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(pool, "room_for", lambda _: 16)
    monkeypatch.setattr(early_kernels, "room_for_builders", lambda _: 16)


def plan_of(profiles):
    (path := Path("+".join(str(PROFILES.index(each)) for each in profiles))).write_bytes(b"plan")
    return Plan(path, 4, (), (), tuple(profiles), {})


class Process:
    """Its kernels are named after its plan."""

    def __init__(self, plan, run, free):
        self.plan, self.run, self.free = plan, run, free

    def __call__(self, size):
        self.run(size)

    def memory(self):
        return Memory(1 << 30, self.free)

    def kernels(self, profile):
        assert profile == 0
        return self.plan.path.name


def kernels_after(run, meanwhile=lambda: None, kept=3, free=80 << 30):
    def whole():
        meanwhile()
        return BudgetedPlan(plan_of(PROFILES[:kept]), 0, ())

    def load(plan):
        return contextlib.nullcontext(Process(plan, run, free))

    built, kernels = early_kernels.EarlyKernels(plan_of, load, PROFILES, 1000).during(whole, CASES)
    assert [path.name for path in Path().glob("[0-9]*")] == [built.plan.path.name]
    return kernels


def test_each_shape_runs_once_while_the_builder_is_busy():
    ran, five = [], threading.Semaphore(0)

    def until_all_ran():
        assert all(five.acquire(timeout=100) for _ in range(5))

    kernels = kernels_after(lambda size: (ran.append(size), five.release()), until_all_ran)
    assert kernels == {0: "0", 1: "1", 2: "2"}
    assert sorted(ran) == [1, 2, 3, 4, 20]


def test_a_range_leaves_its_other_shapes_once_nothing_else_is_awaited(monkeypatch):
    ran, made, real = [], [], early_kernels.EarlyKernels
    monkeypatch.setattr(early_kernels, "EarlyKernels", lambda *a: made.append(real(*a)) or made[0])

    def run(size):
        while size == 1 and made[0]._awaited != {0}:
            threading.Event().wait(0.01)
        ran.append(size)

    assert len(kernels_after(run)) == 3
    assert sorted(ran) == [1, 4, 20]


def test_a_profile_that_failed_or_was_dropped_gives_no_kernels():
    def run(size):
        if size == 4:
            raise ExecutionError("It crashed.")

    assert kernels_after(run) == {0: "0", 2: "2"}
    Path("0+1+2").unlink()
    assert kernels_after(lambda _: None, kept=2) == {0: "0", 1: "1"}


def test_nothing_runs_on_a_gpu_without_room_for_all():
    ran = []
    assert kernels_after(ran.append, free=4 << 30) == {}
    assert not ran


def test_a_failed_build_stops_the_runs_and_leaves_no_plan():
    running = threading.Event()

    def run(_):
        running.set()
        while True:
            raise_if_stopped()

    def refuse():
        running.wait(100)
        raise BuildError("It cannot be built.")

    with pytest.raises(BuildError):
        kernels_after(run, refuse)
    assert not list(Path().glob("[0-9]*"))


@pytest.mark.parametrize(
    ("nodes", "profiles", "room", "expected"),
    [(200, 4, 6, True), (200, 4, 5, False), (100, 4, 16, False), (2000, 1, 16, False)],
)
def test_only_a_slow_build_with_room_beside_it_pays(monkeypatch, nodes, profiles, room, expected):
    monkeypatch.setattr(early_kernels, "room_for_builders", lambda _: room)
    assert early_kernels.pays(SimpleNamespace(graph=range(nodes)), profiles) is expected


@pytest.mark.gpu
def test_kernels_from_other_plans_give_the_answers_of_fresh_ones(monkeypatch, tmp_path):
    monkeypatch.setenv("TRTSMITH_CACHE", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(early_kernels, "_LEAST_NODES", 0)
    result = trtsmith.build(models.residual_cnn(), "m.engine", batch="1:4:8", layer_seconds=0)
    if "RTX" in result.tensorrt:  # Each profile is there alone, and as one of the whole plan.
        assert len(list(cache.glob("kernels/*.bin"))) == 2 * (1 + len(result.exact_profiles))

    def answers():
        with trtsmith.load("m.engine") as engine:
            return [engine(models.random(n, 3, 16, 16))["y"] for n in range(1, 9)]

    early = answers()
    shutil.rmtree(cache)
    Path("m.engine.kernels").unlink(missing_ok=True)
    for found, fresh in zip(early, answers(), strict=True):
        np.testing.assert_array_equal(found, fresh)
