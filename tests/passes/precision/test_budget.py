"""The search for a precision keeps to its trials and its deadline, and says how far it is."""

import itertools
import logging

import numpy as np
import pytest
from models import error, overflowing, random, reference

import trtsmith
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.recipe import Recipe
from trtsmith.passes.precision import fitting
from trtsmith.passes.precision.budget import Allowance, Budget


class Clock:
    time = 0.0

    def __call__(self):
        return self.time


def test_no_trial_starts_that_would_end_too_late():
    budget = Budget(Allowance(99, 25), clock := Clock())
    while budget.allows():
        with budget.trial():
            clock.time += 7
    assert (budget.spent, clock.time, budget.cut_short, budget.exhausted) == (3, 21, True, False)


def test_trials_end_a_search_before_the_clock_does():
    budget = Budget(Allowance(25, 600), clock := Clock())
    while budget.allows(Allowance(5, 100)):
        with budget.trial(10):
            clock.time += 7
    assert (budget.evaluations, budget.cut_short, budget.exhausted) == (2, False, True)


def test_a_pause_costs_the_search_nothing():
    budget = Budget(Allowance(99, 25), clock := Clock())
    with budget.paused():
        clock.time += 100
    assert budget.left.seconds == 25


def test_a_long_search_reports_its_best_result(caplog):
    caplog.set_level(logging.INFO, "trtsmith")
    budget = Budget(Allowance(300, 600), clock := Clock())
    for _ in range(4):
        with budget.trial():
            clock.time += 6
        budget.found(0.875, "fp16")
    assert caplog.messages == [
        f"Searching: {tried} of at most 300 trials; the best that passes has 87.5% in fp16"
        for tried in (2, 4)
    ]


def test_with_no_time_the_result_is_wider_and_still_right():
    path, x = overflowing(), random(4, 16)
    full = trtsmith.export(path, "full.onnx", batch=4, precision="fp16", search_seconds=np.inf)
    hurry = {"search_seconds": 0, "cache": False}
    hurried = trtsmith.export(path, "out.onnx", batch=4, precision="fp16", **hurry)
    assert hurried.verification.passed
    assert hurried.mix.evaluations < full.mix.evaluations
    assert hurried.mix.narrow_share < full.mix.narrow_share
    assert any("--search-seconds" in note for note in hurried.notes)
    assert not any("--search-seconds" in note for note in full.notes)
    with trtsmith.load("out.onnx") as model:
        y = model({"x": x})["y"]
    assert np.isfinite(y).all()
    assert error(y, reference(path, x=x)["y"]) < 1e-2


@pytest.mark.parametrize(("precision", "trials"), [("fp16", 300), ("fp16", 4), ("int8", 20)])
def test_a_busy_machine_chooses_the_same_recipe_as_an_idle_one(monkeypatch, precision, trials):
    def built(seconds_a_reading):
        ticks = itertools.count(step=seconds_a_reading)
        monkeypatch.setattr(fitting, "Budget", lambda whole: Budget(whole, lambda: next(ticks)))
        result = trtsmith.build(
            overflowing(), "m.engine", batch=4, precision=precision, search_trials=trials,
            data=random(8, 16), tolerance=0.05, targets="sm86", cache=False, layer_seconds=0,
        )  # fmt: skip
        assert next(ticks) > 0 and not any("deadline" in note for note in result.notes)
        return Recipe.of(Manifest.from_file(result.manifest_path, "")), result.notes

    (idle, notes), (busy, _) = built(1e-4), built(1.5)
    assert idle == busy and idle.types.wide
    assert any("--search-trials" in note for note in notes) == (trials == 4)
