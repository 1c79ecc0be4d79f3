"""The nodes whose size depends on the data. Each gives its result padded, with a count."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant, values_read
from trtsmith.passes.lowerings.operands import operands
from trtsmith.passes.lowerings.padding.lengths import Term, Unpaddable, is_natural, varies
from trtsmith.passes.lowerings.padding.suppression import suppressed
from trtsmith.passes.lowerings.padding.walk import Walk, fixed, rank

SIZED_BY_DATA = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
USUAL_BOUND = 1024  # Of a Range, where no run has shown what it needs.
Results = Sequence[ir.Value]


def ranges_of_data(model: ir.Model) -> list[ir.Node]:
    """Find the Range nodes that end at a number computed from floats. They have no bound."""
    live, computed = set(model.graph.inputs), set[ir.Value]()
    for node in model.graph:
        read = () if node.op_type in ("Shape", "Size") else values_read(node)
        if taken := [value for value in read if value in live]:
            live.update(node.outputs)
            if any(v in computed or (v.dtype and v.dtype.is_floating_point()) for v in taken):
                computed.update(node.outputs)
    return [n for n in model.graph if n.op_type == "Range" and n.inputs[1] in computed]


def _marked(node: ir.Node, walk: Walk, mask: ir.Value, size: Term) -> tuple[ir.Value, Term]:
    """Return the places that a flat mask marks, within the node's bound if it has one."""
    add = walk.add
    order, length = add.packing(mask, size)
    if (bound := walk.bounds.get(str(node.name))) is None:
        return order, length
    kept = add.apply("Min", length, walk.limited(node, length.count, bound))
    return add("Slice", order, [0], add.bound(kept)), kept


def _non_zero(node: ir.Node, walk: Walk) -> Results:
    add, (x,) = walk.add, operands(node, 1)
    if not rank(x) or x.dtype is None:
        raise Unpaddable("its input is a scalar")
    mask, sizes = walk.cleared(x), list(map(add.room, walk.shape(x)))
    if x.dtype != ir.DataType.BOOL:
        mask = add("Not", add("Equal", mask, np.zeros((), x.dtype.numpy())))
    rest, length = _marked(node, walk, add("Reshape", mask, [-1]), walk.product(sizes))
    rows = list[ir.Value]()
    for size in map(add.bound, sizes[:0:-1]):
        above = add("Div", rest, size)
        rows.insert(0, add("Sub", rest, add("Mul", above, size)))
        rest = above
    stacked = add("Concat", *(add("Unsqueeze", row, [0]) for row in (rest, *rows)), axis=0)
    return [walk.pad(stacked, {1: length})]


def _compress(node: ir.Node, walk: Walk) -> Results:
    add, (x, condition) = walk.add, operands(node, 2)
    if (axis := node.attributes.get_int("axis")) is None:
        if x in walk.padded:
            raise Unpaddable("it flattens its input")
        axis, x = 0, add("Reshape", x, [-1])
    axis %= rank(x)
    size = add.apply("Min", add.room(walk.length(x, axis)), add.room(walk.length(condition, 0)))
    mask = add("Slice", walk.cleared(condition), [0], add.bound(size))
    if varies(own := walk.length(x, axis)):
        mask = add("And", mask, add("Less", add.places(size), add.count(own)))
    order, length = _marked(node, walk, mask, size)
    return [walk.pad(add("Gather", x, order, axis=axis), walk.lengths(x) | {axis: length})]


def _unique(node: ir.Node, walk: Walk) -> Results:
    """Compare every entry with every other."""
    add, (x,) = walk.add, operands(node, 1)
    if rank(x) != 1 and ("axis" in node.attributes or x in walk.padded):
        raise Unpaddable("it compares whole rows")
    own, x = walk.product(walk.shape(x)), add("Reshape", x, [-1])
    size, column = add.room(own), add("Unsqueeze", x, [1])
    places, filled = add.places(size), add.filled(own)
    same = add("And", add("Equal", column, x), filled)
    earliest = add("ReduceMin", add("Where", same, places, add.bound(size)), [1], keepdims=0)
    first = add("Equal", earliest, places)
    order, length = add.packing(first, size)
    if node.attributes.get_int("sorted", 1):
        before = add("And", add("Greater", column, x), first)
    else:
        before = add("And", add("Greater", add("Unsqueeze", earliest, [1]), places), first)
    inverse = add("ReduceSum", add.integers(before), [1], keepdims=0)
    targets = add("Where", add.filled(length), add("Gather", inverse, order), places)
    order = add("ScatterElements", order, targets, order)
    counts = add("Gather", add("ReduceSum", add.integers(same), [1], keepdims=0), order)
    values, order, counts = (
        walk.pad(v, {0: length}) for v in (add("Gather", x, order), order, counts)
    )
    return values, order, walk.pad(inverse, {0: own}), counts


def _suppress(node: ir.Node, walk: Walk) -> Results:
    add, (boxes, scores, most, overlap, least) = walk.add, operands(node, 5)
    if walk.lengths(boxes).keys() - {1} or walk.lengths(scores).keys() - {2}:
        raise Unpaddable("the number of its pictures or classes depends on the data")
    batch, classes, number = walk.shape(scores)
    most, bound = most or add.value([0]), walk.bounds.get(str(node.name))
    limits = [fixed(most)[0] if most.const_value is not None else None, bound and bound + 1]
    limits.append(_rows_read(node.outputs[0], walk))
    turns = add.room(number)
    for limit in (each for each in limits if each is not None):
        turns = add.apply("Min", turns, max(limit, 1))
    eligible = add.filled(number)
    if least is not None:
        eligible = add("And", eligible, add.form.wide("Greater", scores, least))
    picks = suppressed(
        add.form.wide, walk.fitted(boxes, 1, number), scores, eligible, overlap, add.bound(turns)
    )
    wanted = add("And", add("GreaterOrEqual", picks, 0), add("Less", add.places(turns), most))
    size = walk.product([batch, classes, turns])
    order, length = _marked(node, walk, add("Reshape", wanted, [-1]), size)
    lists = add("Div", order, add.bound(turns))
    picture = add("Div", lists, add.bound(classes))
    label = add("Sub", lists, add("Mul", picture, add.bound(classes)))
    box = add("Gather", add("Reshape", picks, [-1]), order)
    columns = (add("Unsqueeze", column, [1]) for column in (picture, label, box))
    return [walk.pad(add("Concat", *columns, axis=1), {0: length})]


def _rows_read(value: ir.Value, walk: Walk) -> int | None:
    """Return how many leading rows are all that is ever read of a value, if Slice nodes show it."""
    most = 0
    for node, index in value.uses():
        op, found = node.op_type, None
        settings = [None if (c := constant(v)) is None else c.ravel().tolist() for v in node.inputs]
        if (
            op == "Slice"
            and not index
            and all(s or not v for s, v in zip(settings[1:], node.inputs[1:], strict=True))
        ):
            starts, ends, axes, steps = [*settings[1:], None, None][:4]
            axes = [axis % rank(value) for axis in axes or range(len(starts or ()))]
            if 0 not in axes:
                found = _rows_read(node.outputs[0], walk)
            elif starts and ends and min(starts[at := axes.index(0)], ends[at]) >= 0:
                found = ends[at] if not steps or steps[at] > 0 else None
        elif op in ("Cast", "Identity") or (node in walk.choices and index):
            found = _rows_read(node.outputs[0], walk)
        elif op in ("Gather", "Squeeze") and not index:
            axes = [node.attributes.get_int("axis", 0)] if op == "Gather" else [*settings, None][1]
            if axes and all(axis % rank(value) for axis in axes):
                found = _rows_read(node.outputs[0], walk)
        if found is None:
            return None
        most = max(most, found)
    return None if value.is_graph_output() else most


def _range(node: ir.Node, walk: Walk) -> Results:
    add, (start, end, step) = walk.add, operands(node, 3)
    if not (stride := fixed(step)[0]) or start.dtype is None:
        raise Unpaddable("its step is 0")
    if end in walk.sizes:
        if stride < 1 or stride % 1 or fixed(start)[0] % 1:
            raise Unpaddable("it counts down, or in fractions")
        span = add.apply("Add", walk.terms(end)[0], int(stride - 1 - fixed(start)[0]))
        length = add.apply("Div", span, int(stride))
        length = length if is_natural(length) else add.apply("Max", length, 0)
    else:
        exact, to = add.form.wide, int(ir.DataType.FLOAT)
        steps = exact("Div", exact("Cast", exact("Sub", end, start), to=to), np.float32(stride))
        count = add("Max", add("Reshape", add.integers(exact("Ceil", steps)), [1]), 0)
        length = walk.limited(node, count, walk.bounds.get(str(node.name), USUAL_BOUND))
    places = add.places(length)
    if start.dtype == ir.DataType.INT64 and stride == 1 and constant(start) == 0:
        return [walk.pad(places, {0: length})]
    exact = add.form.wide
    moved = exact("Add", exact("Mul", exact("Cast", places, to=int(start.dtype)), step), start)
    return [walk.pad(moved, {0: length})]


MAKERS = {
    "Compress": _compress,
    "NonMaxSuppression": _suppress,
    "NonZero": _non_zero,
    "Range": _range,
    "Unique": _unique,
}
