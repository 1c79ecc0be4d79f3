"""A TensorRT that times its kernels. RTX builds each plan, and is taken for one."""

import threading
from pathlib import Path

import models
import onnx_ir as ir
import pytest
from spoiling import Spoilt, compiler

import trtsmith
from trtsmith.compile import worker
from trtsmith.compile.builder import Builder
from trtsmith.compile.plan import Toolchain
from trtsmith.core import workers
from trtsmith.core.children import Child
from trtsmith.core.side_by_side import side_by_side
from trtsmith.core.workers import Role
from trtsmith.errors import ExecutionError
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.frontends.frameworks import host
from trtsmith.graph.io import weight_bytes
from trtsmith.optimize.outcome import Fitted
from trtsmith.optimize.speed import tuning
from trtsmith.optimize.speed.clock import Clock

RUNNING = Role("The test's engine", ExecutionError)


@pytest.fixture(autouse=True)
def times_kernels(monkeypatch):
    monkeypatch.setattr(Toolchain, "compiles_at_run_time", False)


@pytest.fixture
def calls(monkeypatch):
    """List each call of a child: its function, and the tasks of the children that live or work."""
    call, seen, busy, children, lock = Child.call, [], [], set(), threading.Lock()

    def noting(self, function, *arguments):
        with lock:
            children.add(self)
            busy.append(self.task)
            own = arguments[1] if function is workers._within else function
            seen.append((own, sorted(each.task for each in children if each.alive), [*busy]))
        try:
            return call(self, function, *arguments)
        finally:
            busy.remove(self.task)

    monkeypatch.setattr(Child, "call", noting)
    return seen


def faithfully(graph, plan):
    return Spoilt(graph, lambda node: False)


def test_a_builder_has_the_gpu_to_itself(monkeypatch, calls):
    monkeypatch.setattr(workers, "room_for", lambda _: 4)
    graph = ir.load(models.mlp(batch=2))
    with Builder(BuilderSettings(targets=("sm86",)), None) as builder:
        jobs = [lambda: builder.build(graph, ()), lambda: builder.workers.run(RUNNING, int)] * 2
        side_by_side(lambda job: job(), jobs, len(jobs))
    assert [len(working) for *_, working in calls] == [1] * 5


@pytest.mark.parametrize(("on_a_jetson", "alive"), [(True, [1, 1, 1]), (False, [1, 2, 2])])
def test_on_a_jetson_no_idle_process_holds_memory_that_another_needs(
    monkeypatch, calls, on_a_jetson, alive
):
    monkeypatch.setattr(Builder, "shares_memory", on_a_jetson)
    with Builder(BuilderSettings(targets=("sm86",)), None) as builder:
        builder.workers.run(RUNNING, int)
        builder.build(ir.load(models.mlp(batch=2)), ())
    assert [len(living) for _, living, _ in calls] == alive


@pytest.mark.frameworks
@pytest.mark.parametrize("seed", ["0", "os.getpid()"])
def test_on_a_jetson_the_framework_is_unloaded_while_tensorrt_works(monkeypatch, calls, seed):
    monkeypatch.setattr(Builder, "shares_memory", True)
    Path("net.py").write_text(
        f"import os, torch\ndef make(): torch.manual_seed({seed}); return torch.nn.Linear(4, 4)"
    )
    options = dict(data=models.random(4, 4), shapes={"input": "2,4"}, targets="sm86")
    result = trtsmith.build("net.py:make", "m.engine", **options)
    assert [living for own, living, _ in calls if own is worker.build] == [["TensorRT's builder"]]
    assert [own for own, *_ in calls].count(host.load) == 2  # Again for the samples to store.
    is_the_same = seed == "0"
    assert result.verification.passed and bool(result.samples_path) == is_the_same
    assert ("has other weights" in str(result.notes)) != is_the_same


def builds(calls):
    return [own for own, *_ in calls].count(worker.build)


def test_the_builder_runs_once_unless_the_budget_is_in_doubt(calls):
    with compiler(models.residual_cnn(), faithfully) as made:
        whole = made.compile("fp16")
        beyond_weights = whole.plan.size - weight_bytes(whole.graph)
    assert (builds(calls), len(whole.plan.profiles)) == (1, 4)
    assert whole.built.exact_bytes == beyond_weights
    with compiler(models.residual_cnn(), faithfully, exact_budget=beyond_weights - 4096) as made:
        measured = made.compile("fp16")
    assert (builds(calls), len(measured.plan.profiles)) == (1 + 2, 4)
    budget = measured.built.exact_bytes // 2
    with compiler(models.residual_cnn(), faithfully, exact_budget=budget) as made:
        fewer = made.compile("fp16")
    assert len(fewer.plan.profiles) == 2 and 0 < fewer.built.exact_bytes <= budget


class Scripted(Clock):
    """The plain graph takes 1 ms."""

    def __init__(self, rewritten_ms):
        self.rewritten_ms = rewritten_ms

    def device_seconds(self, compiler, engine, runs):
        return [[(self.rewritten_ms if engine.recipe.rewrites else 1) / 1e3] * runs]


@pytest.mark.parametrize(
    ("source", "options", "ms", "kept"),
    [
        (models.residual_cnn, {}, 0.5, [True]),
        (models.residual_cnn, {}, 2, [False]),
        (models.residual_cnn, {"layer_seconds": 0}, 0.5, []),
        (models.mlp, {}, 0.5, []),  # No rule applies.
    ],
)
def test_rewrites_are_timed_however_slow_the_builder_is(
    monkeypatch, calls, source, options, ms, kept
):
    monkeypatch.setattr(tuning, "_LEAST_OPERATIONS", 0)
    with compiler(source(), faithfully, batch=2, **options) as made:
        first = made.compile("fp16")
        first.built = first.built._replace(seconds=900)
        fitted = tuning.speed_up(made.driver, Fitted(first, None), Scripted(ms))
    assert first.recipe.rewrites == {} and fitted.verification.passed
    assert [(t.kept, t.device_ms) for t in fitted.trials] == [(k, pytest.approx(ms)) for k in kept]
    assert bool(fitted.outcome.recipe.rewrites) == any(kept) and builds(calls) == 1 + len(kept)
