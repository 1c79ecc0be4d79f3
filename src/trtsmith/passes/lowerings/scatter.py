"""A scatter with a reduction combines the updates of each target, and then scatters plainly.

Each update is compared with each target. The targets are all places of the data or, if there are
fewer of those, the updates' own: updates of one place then write the same value.
"""

import math

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import INT64, Term, highest, is_typed, lowest, operands
from trtsmith.passes.lowerings import lowering

_STEPS = {"add": "Add", "mean": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCTIONS = {"add": "Sum", "mean": "Sum", "mul": "Prod", "max": "Max", "min": "Min"}


@lowering("ScatterElements", "ScatterND")
def scatter(node: ir.Node, add: Form) -> ir.Value | None:
    data, indices, updates = operands(node, add, 3)
    kind = node.attributes.get_string("reduction", "none")
    if not is_typed(node) or kind not in _STEPS:
        return None
    dtype = data.dtype
    if dtype == ir.DataType.BOOL or (dtype.is_integer() and dtype.bitwidth < 32):
        data, updates = data.to(INT64), updates.to(INT64)
    if node.op_type == "ScatterND":
        result = _scatter_slices(data, indices, updates, kind)
    else:
        axis = node.attributes.get_int("axis", 0) % data.rank
        result = _scatter_elements(data, indices, updates, kind, axis)
    return None if result is None else result.to(dtype).value


def _scatter_slices(data: Term, indices: Term, updates: Term, kind: str) -> Term | None:
    assert indices.value.shape is not None
    if not isinstance(depth := indices.value.shape[-1], int):
        return None
    few = _most(indices, slice(-1)) < _most(data, slice(depth))
    count, height, width = indices.volume(0, -1), data.volume(0, depth), data.volume(depth)
    places, columns = count.count() * 0, indices.to(INT64).reshape(count, depth)
    for axis in range(depth):
        places = places * data.size(axis) + _from_the_front(columns.take(axis, 1), data.size(axis))
    table, rows = data.reshape(height, width), updates.reshape(count, width)
    hits = (places if few else height.count()).trailing(1).equals(places)
    new = _updated(table.take(places) if few else table, _rows(hits, rows, kind), hits, 1, kind)
    return (table.op("ScatterND", places.trailing(1), new) if few else new).reshape(data.sizes())


def _scatter_elements(data: Term, indices: Term, updates: Term, kind: str, axis: int) -> Term:
    rank, size = data.rank, data.size(axis)
    few = _most(indices, slice(axis, axis + 1)) < _most(data, slice(axis, axis + 1))
    order = [axis, *(each for each in range(rank) if each != axis)]
    data, places, updates = (each.transpose(*order) for each in (data, indices, updates))
    places = _from_the_front(places.to(INT64), size)
    if (line := _repeated_line(indices, axis)) is not None:
        line = _from_the_front(line.to(INT64), size).op("Expand", places.sizes(0, 1))
        targets = (line if few else size.count()).trailing(1)
        hits, width = targets.equals(line), updates.volume(1)
        rows = _rows(hits, updates.reshape(line.size(0), width), kind)
        combined = rows.reshape(targets.size(0), updates.sizes(1))
        hits, targets = hits.trailing(rank - 1), targets.reshape(targets.size(0), *[1] * (rank - 1))
    else:
        targets = places if few else size.count().trailing(rank - 1)
        hits = targets.unsqueeze(1).equals(places)
        combined = _masked(hits, updates, kind)
    targets = targets.op("Expand", combined.sizes())
    new = _updated(data.op("GatherElements", targets), combined, hits, 0, kind)
    return data.op("ScatterElements", targets, new).transpose(*map(order.index, range(rank)))


def _most(term: Term, axes: slice) -> float:
    """Return the most elements that these axes have together. It only chooses the cheaper form."""
    shape = term.add.largest(term.value)
    return math.inf if shape is None else math.prod(shape[axes])


def _from_the_front(places: Term, size: Term) -> Term:
    return places.where(places >= 0, places + size)


def _repeated_line(indices: Term, axis: int) -> Term | None:
    """Return the one line of indices that is expanded over the other axes, as a GNN has it."""
    node = indices.value.producer()
    source = node.inputs[0] if node and node.op_type == "Expand" else None
    if source is None or source.shape is None:
        return None
    sizes = [1] * (indices.rank - len(source.shape)) + list(source.shape)
    if any(size != 1 for each, size in enumerate(sizes) if each != axis):
        return None
    return Term(indices.add, source).op("Reshape", [-1])


def _masked(hits: Term, updates: Term, kind: str) -> Term:
    """Reduce over axis 1 of `hits`, which is axis 0 of the updates."""
    neutral = {"mul": 1, "max": lowest(updates.dtype), "min": highest(updates.dtype)}.get(kind, 0)
    return updates.where(hits, neutral).reduce(_REDUCTIONS[kind], 1)


def _rows(hits: Term, rows: Term, kind: str) -> Term:
    """Combine the rows that hit each target. Sums of floats are matrix products."""
    if _REDUCTIONS[kind] != "Sum" or not rows.dtype.is_floating_point():
        return _masked(hits.trailing(1), rows, kind)
    # In a product, a NaN or an infinity would reach every target, so those are counted apart.
    chosen, below, above = hits.to(rows.dtype), rows < np.inf, rows > -np.inf
    total = chosen @ rows.where(below & above, 0)
    for finite, infinity in ((below, np.inf), (above, -np.inf)):
        total = total.where((chosen @ (~finite).to(rows.dtype)).equals(0), total + infinity)
    return total


def _updated(old: Term, combined: Term, hits: Term, missing_axes: int, kind: str) -> Term:
    new = old.op(_STEPS[kind], combined)
    if kind != "mean":
        return new
    count = (hits.to(INT64).reduce("Sum", 1) + 1).trailing(missing_axes).to(new.dtype)
    return (new if new.dtype.is_floating_point() else new - new % count) / count
