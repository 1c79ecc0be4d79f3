"""The nodes that make sequences, and those that read them. None means that one cannot be followed.

An optional tensor counts as a sequence of one element or of none.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant, is_collection
from trtsmith.passes.repairs.sequences.contents import (
    Chunks,
    Contents,
    Follower,
    Rows,
    joined,
    length,
    listed,
    rank_of,
    size_of,
    stacked,
)

_INT64 = int(ir.DataType.INT64)


def _operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _construct(node: ir.Node, _: Follower) -> Contents | None:
    elements = [value for value in node.inputs if value]
    return None if any(map(is_collection, elements)) else elements


def _insert(node: ir.Node, follower: Follower) -> Contents | None:
    contents, element = follower.of(node.inputs[0]), node.inputs[1]
    if contents is None or element is None:
        return None
    if (position := _operand(node, 2)) is None:
        return [*contents, element]
    elements, index = listed(contents, follower.adding(node)), constant(position)
    if elements is None or index is None:
        return None
    return [*elements[: index.item()], element, *elements[index.item() :]]


def _erase(node: ir.Node, follower: Follower) -> Contents | None:
    elements, position = (
        listed(follower.of(node.inputs[0]), follower.adding(node)),
        _operand(node, 1),
    )
    index = np.array(-1) if position is None else constant(position)
    if not elements or index is None or not -len(elements) <= index.item() < len(elements):
        return None
    del elements[index.item()]
    return elements


def _split(node: ir.Node, follower: Follower) -> Contents | None:
    x, split, add = node.inputs[0], _operand(node, 1), follower.adding(node)
    if x is None or not (rank := rank_of(x)):
        return None
    axis = node.attributes.get_int("axis", 0) % rank
    whole = size_of(x, axis)
    if split is None:
        keep, others = node.attributes.get_int("keepdims", 1), [i for i in range(rank) if i != axis]
        rows = add("Transpose", x, perm=[axis, *others])
        return [Rows(add("Unsqueeze", rows, [axis + 1]) if keep else rows, rank - 1 + keep, whole)]
    sizes = add("Cast", split, to=_INT64)
    if rank_of(split) == 0:
        if whole is None or (size := constant(split)) is None or size <= 0:
            return [Chunks(x, axis, sizes)]
        known = np.diff([*range(0, whole, int(size)), whole])
        sizes = add("Identity", known)
        count: int | None = len(known)
    else:
        count = size_of(split, 0)
    if not count:
        return None
    pieces = add("Split", x, sizes, axis=axis).producer()
    assert pieces is not None
    pieces.resize_outputs(count)
    for value in pieces.outputs:
        value.name, value.shape = (
            follower.editor.name(f"{pieces.name}_piece"),
            ir.Shape([None] * rank),
        )
    return list(pieces.outputs)


def _at(node: ir.Node, follower: Follower) -> ir.Value | None:
    contents, position, add = follower.of(node.inputs[0]), node.inputs[1], follower.adding(node)
    if not contents:
        return None
    if (known := constant(position)) is not None:
        index = known.item()
        passed = contents[: index + 1] if index >= 0 else contents[index:]
        if len(passed) == max(index + 1, -index) and all(isinstance(p, ir.Value) for p in passed):
            return add("Identity", contents[index])
    place = add("Cast", position, to=_INT64)
    if rank_of(position):
        place = add("Squeeze", place, [0])
    if known is None or known < 0:
        if (count := length(contents, add)) is None:
            return None
        place = add("Where", add("Less", place, 0), add("Add", place, count), place)
    if isinstance(chunks := contents[0], Chunks) and len(contents) == 1:
        start = add("Unsqueeze", add("Mul", place, chunks.size), [0])
        return add("Slice", chunks.tensor, start, add("Add", start, chunks.size), [chunks.axis])
    rows = stacked(contents, add)
    return rows and add("Gather", rows, place)


def _length(node: ir.Node, follower: Follower) -> ir.Value | None:
    contents = follower.of(node.inputs[0])
    return None if contents is None else length(contents, follower.adding(node))


def _concatenate(node: ir.Node, follower: Follower) -> ir.Value | None:
    add, pieces = follower.adding(node), []
    axis, new_axis = node.attributes["axis"].as_int(), bool(node.attributes.get_int("new_axis"))
    for part in follower.of(node.inputs[0]) or ():
        if isinstance(part, ir.Value):
            pieces.append(add("Unsqueeze", part, [axis]) if new_axis else part)
        elif isinstance(part, Rows):
            pieces.append(joined(part, axis, new_axis, add))
        elif isinstance(part, Chunks) and not new_axis and _is_axis(part, axis):
            pieces.append(part.tensor)
        else:
            return None
    return add("Concat", *pieces, axis=axis) if pieces else None


def _is_axis(chunks: Chunks, axis: int) -> bool:
    return chunks.axis in (axis, axis + (rank_of(chunks.tensor) or 0))


def _optional(node: ir.Node, follower: Follower) -> Contents | None:
    """Give what an optional holds. A plain tensor counts as present, and none as absent."""
    if (value := _operand(node, 0)) is None:
        return []
    return [value] if isinstance(value.type, ir.TensorType) else follower.of(value)


def _has_element(node: ir.Node, follower: Follower) -> ir.Value | None:
    value, contents = _operand(node, 0), _optional(node, follower)
    if value and isinstance(value.type, ir.SequenceType):
        contents = [value]
    return None if contents is None else follower.adding(node)("Identity", np.bool_(len(contents)))


def _get_element(node: ir.Node, follower: Follower) -> ir.Value | None:
    if is_collection(node.outputs[0]):
        return None
    elements = listed(_optional(node, follower), follower.adding(node))
    return elements[0] if elements else None


MAKERS: dict[str, Callable[[ir.Node, Follower], Contents | None]] = {
    "Optional": _construct,
    "SequenceConstruct": _construct,
    "SequenceEmpty": _construct,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SplitToSequence": _split,
}
READERS: dict[str, Callable[[ir.Node, Follower], ir.Value | None]] = {
    "ConcatFromSequence": _concatenate,
    "OptionalGetElement": _get_element,
    "OptionalHasElement": _has_element,
    "SequenceAt": _at,
    "SequenceLength": _length,
}
