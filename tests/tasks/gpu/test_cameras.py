"""Several iterables of frames at once."""

import itertools
import threading

import numpy as np
import pytest

import trtsmith
from trtsmith import InputError


def camera(levels, size=(30, 40)):
    frame = np.empty((*size, 3), np.uint8)  # It is filled again and again, as a real one's is.
    for level in levels:
        frame[...] = level
        yield frame


@pytest.fixture(params=["engine", "onnx"])
def model(request, machine, plans):
    with trtsmith.load(plans / f"mean.{request.param}") as loaded:
        yield loaded


def level(answer):
    return round(float(answer["y"].mean()) * 255)


def test_each_frame_is_answered_once_and_in_its_camera_s_order(model):
    given = [range(40), range(100, 103), range(200, 225)]
    answers = list(
        trtsmith.stream(model, [camera(each, (24 + 8 * n, 32)) for n, each in enumerate(given)])
    )
    assert [each["sample"] for each in answers] == list(range(68))
    for index, levels in enumerate(given):
        own = [(a["frame"], level(a)) for a in answers if a["camera"] == index]
        assert own == list(enumerate(levels))


def test_a_silent_camera_holds_no_other_up(model):
    woken = threading.Event()

    def silent():
        woken.wait()
        yield from camera([9])

    answers = trtsmith.stream(model, [silent(), camera([1, 2])])
    assert [level(each) for each in itertools.islice(answers, 2)] == [1, 2]
    woken.set()
    assert [level(each) for each in answers] == [9]


def test_old_frames_are_dropped_and_counted(model):
    answered, ended = threading.Event(), threading.Event()

    def hasty():
        yield from camera([0])
        answered.wait()
        yield from camera(range(1, 20))
        ended.set()

    answers = trtsmith.stream(model, [hasty()], drop_frames=True)
    assert next(answers)["dropped"] == 0
    answered.set()
    ended.wait()
    assert [(a["frame"], a["dropped"], level(a)) for a in answers] == [(19, 18, 19)]


def test_a_camera_s_fault_is_raised_after_its_frames(model):
    def failing():
        yield from camera([5])
        raise OSError("unplugged")

    answers = trtsmith.stream(model, [failing()])
    assert level(next(answers)) == 5
    with pytest.raises(OSError, match="unplugged"):
        next(answers)
    with pytest.raises(InputError, match="Frame 0 of camera 1 is no picture"):
        list(trtsmith.stream(model, [camera([1]), iter([None])]))
    with pytest.raises(InputError, match="drop_frames is for cameras"):
        list(trtsmith.stream(model, camera([1]), drop_frames=True))
