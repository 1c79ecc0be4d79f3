"""Changes that let TensorRT take a graph, and keep its function. Each file holds one.

The rules listed here change a tidy model in place, subgraphs included, and say in words what they
did. `distinct_outputs`, `frozen_inputs` and `dynamic_batch` change the inputs or outputs, so a
source applies them, and its runner follows.
"""

from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from trtsmith.core.shapes import Profile
from trtsmith.formats.records import Repair
from trtsmith.graph.tidy import tidy
from trtsmith.passes.repairs import (
    doubles,
    fixed_branches,
    foreign_quantisation,
    integers,
    sequences,
    small_floats,
    uniform_offsets,
)

_ROUNDS = 32  # A folded branch may bring another to light.


def repairs(model: ir.Model, profiles: Sequence[Profile]) -> Iterator[tuple[Repair, ir.Model]]:
    """Each repair that applies, and the model after it."""
    rules: dict[str, Callable[[ir.Model], str | None]] = {
        "fixed-branches": lambda graph: fixed_branches.repair(graph, profiles),
        "sequences": sequences.repair,
        "foreign-quantisation": foreign_quantisation.repair,
        "uniform-offsets": uniform_offsets.repair,
        "doubles": doubles.repair,
        "small-floats": small_floats.repair,
        "integers": integers.repair,
    }
    copy = model.clone()
    for name, rule in rules.items():
        for _ in range(_ROUNDS):
            if not (description := rule(copy)):
                break
            model = tidy(copy)
            yield Repair(name, description), model
            copy = model.clone()


def repaired(model: ir.Model, profiles: Sequence[Profile]) -> tuple[ir.Model, Sequence[Repair]]:
    """For looking at a model. A build checks each repair on its way."""
    found = list(repairs(model, profiles))
    return found[-1][1] if found else model, [repair for repair, _ in found]
