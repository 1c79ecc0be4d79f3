"""What is timed, and what a user hears of slow calls."""

import types

import pytest
from live import Around, dense, made, noise, rehearse, torch

from trtsmith.api.load import load
from trtsmith.formats.options.commands import AccelerateSpec
from trtsmith.inplace.guards.inventory import Inventory
from trtsmith.inplace.guards.watch import Watch
from trtsmith.inplace.judging.job import Job
from trtsmith.inplace.replacing import Replacement
from trtsmith.runtime import stalls

pytestmark = pytest.mark.frameworks

X = noise(2, 8)


def test_a_load_that_sets_in_midway_slows_both_sides_alike(monkeypatch):
    model, clock = made(dense), types.SimpleNamespace(now=0.0, runs=0)

    def run():
        clock.runs += 1
        load = 3 if clock.runs > 30 else 1
        clock.now += load * (1e-3 if "forward" in vars(model) else 2e-3)
        return model(X)

    timer = types.SimpleNamespace(perf_counter=lambda: clock.now)
    monkeypatch.setattr("trtsmith.inplace.judging.job.time", timer)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    job = Job(Inventory(model), run, AccelerateSpec.of({}), gpu=0)
    clock.runs = 0
    assert job.in_turns((), [Replacement(model)]) == pytest.approx([6e-3, 3e-3])


def test_a_timed_run_does_not_pay_for_putting_the_engines_in(monkeypatch):
    model, looks, in_each_run = made(Around, None), [], []
    monkeypatch.setattr("trtsmith.inplace.sites.Watch", lambda m: looks.append(m) or Watch(m))

    def run():
        looks.clear()
        result = model.second(model.first(X))
        in_each_run.append(len(looks))
        return result

    assert rehearse(model, run).parts[1].runs_on == "onnxruntime"
    assert any(in_each_run) and in_each_run[-4:] == [0] * 4


def test_a_wait_for_kernels_is_told_only_after_the_trials_and_in_words_that_fit(
    monkeypatch, caplog
):
    def stalling(*arguments, **options):
        runner = load(*arguments, **options)

        class Stalling(type(runner)):
            def __call__(self, inputs):
                stalls.tell_of_compiling("TensorRT-RTX", {}, True)
                return super().__call__(inputs)

        runner.__class__ = Stalling
        return runner

    monkeypatch.setattr("trtsmith.api.accelerate.load", stalling)
    model = made(Around, None)
    with rehearse(model, lambda: model.first(X)):
        assert not caplog.messages
        model.first(X)
    stalls.tell_of_compiling("TensorRT-RTX", {}, True)
    ours, of_load = caplog.messages
    assert "A call of first waited" in ours and "--size" not in ours and "--size" in of_load
