"""What `compile` does about a miss that is no fault of TensorRT."""

import models
import pytest
from spoiling import Spoilt, compiler

from trtsmith.errors import ToleranceError
from trtsmith.graph.rewrites import RULES
from trtsmith.precision.recipe import Recipe


def faithfully(graph, plan):
    return Spoilt(graph, lambda node: False)


@pytest.mark.parametrize("execute", [None, faithfully])
def test_a_rewrite_that_causes_a_miss_is_dropped_and_named(monkeypatch, execute):
    def wrong(node, add):
        return add("Abs", node.inputs[0]) if node.op_type == "Relu" else None

    monkeypatch.setitem(RULES, "weighted-sum", wrong)
    with compiler(models.residual_cnn(), execute, batch=2) as made:
        engine = made.compile(Recipe("fp16").apply(made.model.graph))
    assert engine.verification.passed and list(engine.rewrites) == ["channel-padding"]
    (note,) = engine.notes
    assert note.startswith("The rewrite weighted-sum was dropped") and "Output 'y' misses" in note


def test_with_no_gpu_a_graph_that_misses_is_never_built():
    with compiler(models.overflowing(), None) as made:
        with pytest.raises(ToleranceError) as raised:
            made.compile(Recipe("fp16").apply(made.model.graph))
        assert not list(made.builder._folder.glob("*.engine"))
    assert not raised.value.final and not raised.value.verification.passed
