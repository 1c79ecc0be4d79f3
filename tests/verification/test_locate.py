import models
import pytest
from models import random

from trtsmith.graph.tidy import tidy
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.compare import Difference
from trtsmith.verification.locate import bisect

INPUTS, MISS = {"x": random(2, 8)}, Difference("y", False, 1.0)


def two_branches(wrong=None):
    steps = [(f"{side}{i + 1}", f"{side}{i}") for side in "ab" for i in range(20)]
    chains = " ".join(f"{new} = {'Abs' if new == wrong else 'Neg'}({old})" for new, old in steps)
    text = (
        f"(float[2,8] x) => (float[2,8] y) {{ a0 = Sin(x) b0 = Cos(x) {chains} y = Add(a20, b20) }}"
    )
    return tidy(models.graph(text))


def run(part):
    return OnnxRunner(part, literal=True)(INPUTS)


@pytest.mark.parametrize("width", [1, 2, 5, 16, 99])
@pytest.mark.parametrize("wrong", ["a1", "a20", "b1", "b13"])
def test_the_first_wrong_node_is_found_at_any_width(width, wrong):
    found = bisect(two_branches(), two_branches(wrong), run, INPUTS, MISS, 1e-2, width)
    assert found.node == f"{wrong}_node"


def test_cuts_that_cannot_be_built_are_passed_over():
    def picky(part):
        return None if len(part.graph) % 2 == 0 and len(part.graph) < 22 else run(part)

    assert (
        bisect(two_branches(), two_branches("a4"), picky, INPUTS, MISS, 1e-2, 4).node == "a4_node"
    )


def test_no_node_is_blamed_without_a_fault_or_without_time():
    right, wrong = two_branches(), two_branches("a4")
    assert "does not show the fault" in bisect(right, right, run, INPUTS, MISS, 1e-2, 4).method
    assert bisect(right, wrong, run, INPUTS, MISS, 1e-2, 4, deadline=0).method == "time ran out"
