"""The first node at which a result departs from its source."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.side_by_side import side_by_side
from trtsmith.graph.describe import ancestry, is_float
from trtsmith.runtime.onnxruntime.probe import cut_at, inner_tensors, stream_tensors, tensor_shapes
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.compare import Difference, compare
from trtsmith.verification.results import Divergence

log = logging.getLogger(__name__)

T = TypeVar("T")


def _found(value: ir.Value, difference: Difference, method: str) -> Divergence:
    node = value.producer()
    assert node is not None
    return Divergence(
        node.name, method, node.op_type, value.name, difference.error, difference.fault
    )


def _counterparts(source: ir.Model, candidate: ir.Model) -> dict[str, str]:
    """The candidate's name for each tensor of the source that it has too.

    Tensors are matched by their own name, or else by that of their node.
    """
    theirs = inner_tensors(candidate)
    ours = inner_tensors(source)
    by_node = {_origin(value): name for name, value in theirs.items() if name not in ours}
    matches = {
        name: name if name in theirs else by_node.get(_origin(value))
        for name, value in ours.items()
    }
    return {name: match for name, match in matches.items() if match}


def _origin(value: ir.Value) -> tuple:
    node = value.producer()
    assert node is not None
    return node.name, node.op_type, value.index()


def scan(
    source: ir.Model, candidate: ir.Model, inputs: Arrays, outputs: list[str], tolerance: float
) -> Divergence:
    """Compare two graphs tensor by tensor, on the way to the outputs that miss."""
    tensors, matches = inner_tensors(source), _counterparts(source, candidate)
    upstream = {v for output in outputs if output in tensors for v in ancestry(tensors[output])}
    names = [name for name in matches if tensors[name] in upstream]
    method = f"compared {len(names)} tensors that both graphs name"
    for difference in _differences(
        source, candidate, {n: matches[n] for n in names}, inputs, tolerance
    ):
        if not difference.passed:
            return _found(tensors[difference.name], difference, method)
    return Divergence(None, f"{method}, and none differs")


def errors_along(source: ir.Model, candidate: ir.Model, inputs: Arrays) -> list[tuple[str, float]]:
    """Each node's error, for the float tensors that both graphs have."""
    tensors = inner_tensors(source)
    matches = {a: b for a, b in _counterparts(source, candidate).items() if is_float(tensors[a])}
    found = _differences(source, candidate, matches, inputs, math.inf)
    return [(str(_origin(tensors[each.name])[0]), each.error) for each in found if each.passed]


def _differences(
    source: ir.Model, candidate: ir.Model, matches: dict[str, str], inputs: Arrays, tolerance: float
) -> Iterator[Difference]:
    shapes = tensor_shapes(source, inputs)
    their_shapes = {theirs: shapes[name] for name, theirs in matches.items()}
    for (name, reference), (_, result) in zip(
        stream_tensors(source, list(matches), inputs, shapes),
        stream_tensors(candidate, list(their_shapes), inputs, their_shapes),
        strict=False,
    ):
        yield compare(name, result, reference, tolerance)


def bisect(
    source: ir.Model,
    candidate: ir.Model,
    run: Callable[[ir.Model], Arrays | None],
    inputs: Arrays,
    miss: Difference,
    tolerance: float,
    width: int = 1,
    deadline: float | None = None,
) -> Divergence:
    """Find a node whose inputs agree and whose output does not, exposing one tensor at a time.

    `run` builds and runs a part of `candidate`, and is called from `width` threads. Exposing all
    tensors at once would undo the fusions in which the fault may lie.
    """
    tensors, matches = inner_tensors(source), _counterparts(source, candidate)
    built: list[str] = []

    def measure(name: str) -> Difference | None:
        built.append(name)
        if (outputs := run(cut_at(candidate, [matches[name]]))) is None:
            return None
        reference = OnnxRunner(cut_at(source, [name]), literal=True)(inputs)[name]
        limit = tolerance if name == miss.name else telling_error(miss.error, tolerance)
        return compare(name, outputs[matches[name]], reference, limit)

    suspects = {name: tensors[name] for name in matches}
    if miss.name not in suspects:
        return Divergence(None, f"the two graphs do not both compute {miss.name!r} in a node")
    wrong: list[Difference] = []
    try:
        for found in ever_earlier(suspects, miss.name, measure, width, width, deadline):
            wrong.append(found)
    except TimeoutError:
        so_far = f", and it is at or before tensor {wrong[-1].name!r}" if wrong else ""
        return Divergence(None, f"time ran out{so_far}")
    if not wrong:
        return Divergence(None, "an engine built again in the same way does not show the fault")
    return _found(tensors[wrong[-1].name], wrong[-1], f"bisected with {len(built)} engines")


def telling_error(at_output: float, tolerance: float) -> float:
    """Return the error above which an inner tensor shows a fault, and not its own rounding."""
    return max(tolerance, min(at_output / 20, 0.05))


def ever_earlier(
    tensors: Mapping[str, ir.Value],
    output: str,
    measure: Callable[[str], Difference | None],
    probes: int,
    width: int,
    deadline: float | None,
) -> Iterator[Difference]:
    """Yield wrong tensors on the way to an output, each upstream of the last, up to the first.

    Each round measures `probes` of them, `width` at a time. None stands for one that cannot be.
    """
    upstream = ancestry(tensors[output])
    suspects = [name for name, value in tensors.items() if is_float(value) or name == output]
    while suspects := [name for name in suspects if tensors[name] in upstream]:
        log.info("Locating the fault among %d tensors", len(suspects))
        chosen = spread(suspects, probes)
        if output in suspects and output not in chosen:  # Without a fault, one round is enough.
            chosen = [*spread(suspects[:-1], probes - 1), output]
        suspects = [name for name in suspects if name not in chosen]
        for found in filter(None, side_by_side(measure, chosen, width, deadline)):
            if tensors[found.name] not in upstream:
                continue
            if found.passed:
                upstream -= ancestry(tensors[found.name])
            else:
                upstream &= ancestry(tensors[found.name])
                yield found


def spread(items: Sequence[T], count: int) -> list[T]:
    """Pick up to `count` items that split the rest into equal runs."""
    count = min(count, len(items))
    return [items[(index + 1) * (len(items) + 1) // (count + 1) - 1] for index in range(count)]
