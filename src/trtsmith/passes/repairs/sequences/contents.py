"""What a sequence holds, in terms of tensors."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtsmith.graph.edit import Add, Editor

END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Rows:
    """Elements of one shape, which lie along axis 0 of a tensor."""

    tensor: ir.Value
    rank: int  # Of one element.
    count: int | None


@dataclass(frozen=True)
class Chunks:
    """A tensor in pieces of one size, whose number the graph does not show."""

    tensor: ir.Value
    axis: int
    size: ir.Value


@dataclass(frozen=True, eq=False)
class Earlier:
    """All that a loop's earlier rounds have left in a sequence."""


Contents = Sequence[ir.Value | Rows | Chunks | Earlier]  # A value is one element.


@dataclass
class Follower:
    editor: Editor
    held: dict[ir.Value, Contents] = field(default_factory=dict)

    def of(self, value: ir.Value | None) -> Contents | None:
        return self.held.get(value) if value else None

    def adding(self, node: ir.Node) -> Add:
        return functools.partial(self.editor.before, node)


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def element_rank(contents: Contents) -> int | None:
    ranks = (rank_of(p) if isinstance(p, ir.Value) else getattr(p, "rank", None) for p in contents)
    return next((rank for rank in ranks if rank is not None), None)


def size_of(value: ir.Value, axis: int) -> int | None:
    size = None if value.shape is None else value.shape[axis]
    return size if isinstance(size, int) else None


def listed(contents: Contents | None, add: Add) -> list[ir.Value] | None:
    """Return each element by itself, if their number is known."""
    elements: list[ir.Value] = []
    for part in contents or ():
        if isinstance(part, ir.Value):
            elements.append(part)
        elif isinstance(part, Rows) and part.count is not None:
            for index in range(part.count):
                elements.append(add("Gather", part.tensor, index))
                elements[-1].shape = ir.Shape([None] * part.rank)
        else:
            return None
    return None if contents is None else elements


def stacked(contents: Contents | None, add: Add) -> ir.Value | None:
    """Return all elements along a new axis 0, unless their shapes are seen to differ."""
    if not contents or not all(isinstance(part, ir.Value | Rows) for part in contents):
        return None
    shapes = [p.shape for p in contents if isinstance(p, ir.Value) and p.shape is not None]
    sizes = ({n for n in axis if isinstance(n, int)} for axis in zip(*shapes, strict=False))
    if len(set(map(len, shapes))) > 1 or any(len(each) > 1 for each in sizes):
        return None
    rows = (p.tensor if isinstance(p, Rows) else add("Unsqueeze", p, [0]) for p in contents)
    return add("Concat", *rows, axis=0)


def length(contents: Contents, add: Add) -> ir.Value | None:
    total = add("Identity", sum(isinstance(part, ir.Value) for part in contents))
    for part in contents:
        if isinstance(part, Earlier):
            return None
        if isinstance(part, Rows):
            total = add("Add", total, add("Gather", add("Shape", part.tensor), 0))
        elif isinstance(part, Chunks):
            whole = add("Gather", add("Shape", part.tensor), part.axis)
            rounded_up = add("Add", whole, add("Sub", part.size, 1))
            total = add("Add", total, add("Div", rounded_up, part.size))
    return total


def joined(rows: Rows, axis: int, new_axis: bool, add: Add) -> ir.Value:
    """Stack or concatenate the rows along an axis."""
    axis %= rows.rank + new_axis
    order = list(range(1, rows.rank + 1))
    moved = add("Transpose", rows.tensor, perm=[*order[:axis], 0, *order[axis:]])
    if new_axis:
        return moved
    after = add("Slice", add("Shape", moved), [axis + 2], [END])
    return add("Reshape", moved, add("Concat", [0] * axis + [-1], after, axis=0))
