"""Inputs and answers for the engine of the `plan` fixture."""

from models import random


def pair(rows=4, columns=64, seed=0):
    return {
        "b": random(rows, columns, seed=2 * seed),
        "a": random(rows, columns, seed=2 * seed + 1),
    }


def assert_right(outputs, inputs):
    assert list(outputs) == ["sum", "difference"]
    for name, expected in zip(
        outputs, (inputs["a"] + inputs["b"], inputs["a"] - inputs["b"]), strict=True
    ):
        assert outputs[name].shape == expected.shape
        assert (outputs[name] == expected).all()
