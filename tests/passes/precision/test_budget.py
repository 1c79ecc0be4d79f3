"""The search for a precision keeps to its time, and says how far it is."""

import logging

import numpy as np
from models import error, overflowing, random, reference

import trtsmith
from trtsmith.passes.precision.budget import Budget


class Clock:
    time = 0.0

    def __call__(self):
        return self.time


def test_no_trial_starts_that_would_end_too_late():
    budget = Budget(25, clock := Clock())
    while budget.allows():
        with budget.trial():
            clock.time += 7
    assert (budget.trials, clock.time, budget.ran_out) == (3, 21, True)


def test_a_pause_costs_the_search_nothing():
    budget = Budget(25, clock := Clock())
    with budget.paused():
        clock.time += 100
    assert budget.left == 25


def test_a_long_search_reports_its_best_result(caplog):
    caplog.set_level(logging.INFO, "trtsmith")
    budget = Budget(120, clock := Clock())
    for _ in range(4):
        with budget.trial():
            clock.time += 6
        budget.found(0.875, "fp16")
    assert caplog.messages == [
        f"Searching: {tried} of 120 s; the best that passes has 87.5% in fp16"
        for tried in ("2 graphs tried in 12", "4 graphs tried in 24")
    ]


def test_with_no_time_the_result_is_wider_and_still_right():
    path, x = overflowing(), random(4, 16)
    full = trtsmith.export(path, "full.onnx", batch=4, precision="fp16", search_seconds=np.inf)
    hurried = trtsmith.export(path, "out.onnx", batch=4, precision="fp16", search_seconds=0)
    assert hurried.verification.passed
    assert hurried.mix.evaluations < full.mix.evaluations
    assert hurried.mix.narrow_share < full.mix.narrow_share
    assert any("--search-seconds" in note for note in hurried.notes)
    assert not any("--search-seconds" in note for note in full.notes)
    with trtsmith.load("out.onnx") as model:
        y = model({"x": x})["y"]
    assert np.isfinite(y).all()
    assert error(y, reference(path, x=x)["y"]) < 1e-2
