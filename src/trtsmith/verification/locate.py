"""The first node at which a result departs from its source."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.graph.describe import ancestry
from trtsmith.onnx_runtime.probe import cut_at, inner_tensors, stream_tensors, tensor_shapes
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.verification.compare import Difference, compare

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Divergence:
    """`node` is a node of the source, or None if none was found. `method` says how or why."""

    node: str | None
    method: str
    operator: str | None = None
    tensor: str | None = None
    error: float | None = None
    fault: str | None = None

    def in_words(self) -> str:
        if self.node is None:
            return f"The first divergence was not found: {self.method}."
        tensor = f", tensor {self.tensor!r}" if self.tensor else ""
        return f"First divergence: {self.node!r} ({self.operator}){tensor}: {self.fault}."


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
    matches = {a: b for a, b in _counterparts(source, candidate).items() if _is_float(tensors[a])}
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
    run: Callable[[ir.Model], Arrays],
    inputs: Arrays,
    output: str,
    tolerance: float,
) -> Divergence:
    """Find a node whose inputs agree and whose output does not, exposing one tensor at a time.

    `run` builds and runs a part of `candidate`. Exposing all tensors at once would undo the
    fusions in which the fault may lie.
    """
    tensors, matches = inner_tensors(source), _counterparts(source, candidate)
    builds = 0

    def measure(name: str) -> Difference:
        nonlocal builds
        builds += 1
        log.info("Locating the divergence: engine %d", builds)
        reference = OnnxRunner(cut_at(source, [name]), literal=True)(inputs)[name]
        return compare(
            name, run(cut_at(candidate, [matches[name]]))[matches[name]], reference, tolerance
        )

    if output not in matches or (worst := measure(output)).passed:
        return Divergence(None, "an engine built again in the same way does not show the fault")
    suspects = [name for name in matches if name != output and _is_float(tensors[name])]
    upstream = ancestry(tensors[output])
    while suspects := [name for name in suspects if tensors[name] in upstream]:
        middle = suspects.pop(len(suspects) // 2)
        difference = measure(middle)
        if difference.passed:
            upstream -= ancestry(tensors[middle])
        else:
            worst = difference
            upstream &= ancestry(tensors[middle])
    return _found(tensors[worst.name], worst, f"bisected with {builds} engines")


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
