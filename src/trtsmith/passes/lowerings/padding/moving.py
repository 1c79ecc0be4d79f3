"""Padding through the operators that move values. A rule may change its node's inputs.

It returns the lengths of the node's outputs, or a padded value that takes the place of the first.
"""

import functools

import onnx_ir as ir

from trtsmith.passes.lowerings.operands import operands
from trtsmith.passes.lowerings.padding.lengths import Length, Term, Unpaddable, is_natural, varies
from trtsmith.passes.lowerings.padding.walk import Lengths, Walk, fixed, rank

_ENDLESS = 2**31 - 1


def _transpose(node: ir.Node, walk: Walk) -> Lengths:
    (x,) = operands(node, 1)
    order = list(node.attributes.get_ints("perm") or range(rank(x))[::-1])
    return {order.index(axis): term for axis, term in walk.lengths(x).items()}


def _unsqueeze(node: ir.Node, walk: Walk) -> Lengths:
    x, axes = operands(node, 2)
    total = rank(x) + len(fixed(axes))
    kept = sorted(set(range(total)) - {axis % total for axis in fixed(axes)})
    return {kept[axis]: term for axis, term in walk.lengths(x).items()}


def _squeeze(node: ir.Node, walk: Walk) -> Lengths:
    x, axes = operands(node, 2)
    if axes is None:
        raise Unpaddable("it names no axes, so the data decide how many its result has")
    gone = {axis % rank(x) for axis in fixed(axes)}
    for axis in gone:
        node.replace_input_with(0, x := walk.fitted(x, axis, 1))
    kept = sorted(set(range(rank(x))) - gone)
    return {kept.index(axis): term for axis, term in walk.lengths(x).items()}


def _reshape(node: ir.Node, walk: Walk) -> ir.Value:
    add, (x, target) = walk.add, operands(node, 2)
    own = walk.shape(x)
    if node.op_type == "Flatten":
        cut = node.attributes.get_int("axis", 1)
        wanted = [walk.product(own[:cut]), walk.product(own[cut:])]
    else:
        copies = not node.attributes.get_int("allowzero", 0)
        wanted = [own[i] if n == 0 and copies else n for i, n in enumerate(walk.terms(target))]
    if -1 in wanted:
        held, others = list(own), list[Term]()
        for term in (each for each in wanted if each != -1):
            held.remove(term) if term in held else others.append(term)
        rest = add.apply("Div", walk.product(held), walk.product(others))
        wanted[wanted.index(-1)] = rest
    if not _keeps_places(walk, own, wanted):
        x = add("Gather", add("Reshape", x, [-1]), _sources(walk, own, wanted))
    result = add("Reshape", x, walk.bounds_of(wanted) if wanted else [], allowzero=1)
    return walk.pad(result, dict(enumerate(wanted)))


def _keeps_places(walk: Walk, own: list[Term], wanted: list[Term]) -> bool:
    """Tell whether every padded axis only has its neighbours regrouped."""

    def grouped(shape: list[Term]) -> list[Term]:
        groups: list[Term] = [1]
        for term in shape:
            groups[-1:] = (
                [groups[-1], term, 1] if varies(term) else [walk.product([groups[-1], term])]
            )
        return groups

    return grouped(own) == grouped(wanted)


def _sources(walk: Walk, own: list[Term], wanted: list[Term]) -> ir.Value:
    """For each place of the padded result, find the one in the flat padded input that it holds."""
    add = walk.add
    flat = add.value(0)
    for term in wanted:
        flat = add(
            "Add", add("Mul", add("Unsqueeze", flat, [-1]), add.count(term)), add.places(term)
        )
    flat, found, stride = add("Reshape", flat, [-1]), add.value(0), add.value(1)
    for term in reversed(own):
        size = add("Max", add.count(term), 1)
        above = add("Div", flat, size)
        found = add("Add", found, add("Mul", add("Sub", flat, add("Mul", above, size)), stride))
        flat, stride = above, add("Mul", stride, add.bound(term))
    return found


def _expand(node: ir.Node, walk: Walk) -> Lengths:
    x, shape = operands(node, 2)
    terms = list(walk.terms(shape))
    total = max(rank(x), len(terms))
    found = walk.align(node, [0], range(-total, 0), terms)
    terms = [found.get(back, terms[back]) for back in range(-len(terms), 0)]
    if terms:
        node.replace_input_with(1, walk.bounds_of(terms))
    return {total + back: term for back, term in found.items()}


def _constant_of_shape(node: ir.Node, walk: Walk) -> Lengths:
    terms = walk.terms(operands(node, 1)[0])
    node.replace_input_with(0, walk.bounds_of(terms))
    return dict(enumerate(terms))


def _tile(node: ir.Node, walk: Walk) -> ir.Value:
    add, (x, repeats) = walk.add, operands(node, 2)
    lengths = {}
    for axis, (own, times) in enumerate(zip(walk.shape(x), walk.terms(repeats), strict=True)):
        lengths[axis] = length = add.apply("Mul", own, times)
        if times != 1:
            size, places = add("Max", add.count(own), 1), add.places(length)
            sources = add("Sub", places, add("Mul", add("Div", places, size), size))
            x = add("Gather", x, sources, axis=axis)
    return walk.pad(x, lengths)


def _concat(node: ir.Node, walk: Walk) -> Lengths | ir.Value:
    add, total = walk.add, rank(operands(node, 1)[0])
    axis, places = node.attributes["axis"].as_int() % total, range(len(node.inputs))
    lengths: Lengths = {}
    for other in set(range(total)) - {axis}:
        parts = operands(node, len(places))
        if any(other in walk.lengths(part) for part in parts):
            lengths[other] = walk.shared(own := [walk.length(part, other) for part in parts])
            lengths[other] = 1 if 1 in own else lengths[other]
            for index, part in enumerate(parts):
                node.replace_input_with(index, walk.fitted(part, other, lengths[other]))
    sizes = [walk.length(part, axis) for part in operands(node, len(places))]
    whole = functools.reduce(functools.partial(add.apply, "Add"), sizes)
    if not any(map(varies, sizes[:-1])):
        return lengths | {axis: whole}
    order, _ = add.packing(add("Concat", *map(add.filled, sizes), axis=0), whole)
    packed = add("Gather", add("Concat", *node.inputs, axis=axis), order, axis=axis)
    return walk.pad(packed, lengths | {axis: whole})


def _split(node: ir.Node, walk: Walk) -> Lengths:
    x, sizes = operands(node, 2)
    if node.attributes.get_int("axis", 0) % rank(x) in walk.lengths(x) or sizes in walk.sizes:
        raise Unpaddable("it splits at places that depend on the data")
    return walk.lengths(x)


def _slice(node: ir.Node, walk: Walk) -> ir.Value:
    add, (x, starts, ends, axes, steps) = walk.add, operands(node, 5)
    firsts, lasts, shape = walk.terms(starts), walk.terms(ends), walk.shape(x)
    chosen = fixed(axes) if axes else range(len(firsts))
    strides = fixed(steps) if steps else [1] * len(firsts)
    lengths = walk.lengths(x)
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = shape[axis := axis % len(shape)]
        if not any(map(varies, (size, start, end))):
            x = add("Slice", x, add.count(start), add.count(end), [axis], [step])
        elif (start, step) == (0, 1) and is_natural(end):
            if not isinstance(end, int) or end < _ENDLESS:
                lengths[axis] = add.apply("Min", size, end)
                x = add("Slice", x, [0], add.bound(lengths[axis]), [axis])
        else:
            lengths[axis], sources = _stepped(walk, size, start, end, step)
            x = add("Gather", x, sources, axis=axis)
    return walk.pad(x, lengths)


def _stepped(walk: Walk, size: Term, start: Term, end: Term, step: int) -> tuple[Term, ir.Value]:
    """Return the length of any slice, and the places that it reads."""
    add = walk.add
    count, last = add.count(size), add("Sub", add.count(size), 1)

    def within(index: Term, least: int) -> ir.Value:
        given = add.count(max(min(index, _ENDLESS), -_ENDLESS) if isinstance(index, int) else index)
        given = add("Where", add("Less", given, 0), add("Add", given, count), given)
        return add("Min", add("Max", given, least), count if step > 0 else last)

    first = within(start, 0)
    span = add("Mul", add("Sub", within(end, 0 if step > 0 else -1), first), 1 if step > 0 else -1)
    taken = add("Div", add("Max", add("Add", span, abs(step) - 1), 0), abs(step))
    length = Length(taken, add.bound(size))
    sources = add("Add", first, add("Mul", add.places(length), step))
    return length, add("Where", add.filled(length), sources, 0)


def _pad(node: ir.Node, walk: Walk) -> Lengths:
    add, (x, widths, filling, axes) = walk.add, operands(node, 4)
    lengths, margins = walk.lengths(x), walk.terms(widths)
    for index, axis in enumerate(fixed(axes) if axes else range(rank(x))):
        before, after = margins[index :: len(margins) // 2]
        if (axis := axis % rank(x)) not in lengths and not (varies(before) or varies(after)):
            continue
        if (before, after) == (0, 0):
            continue
        plain = node.attributes.get_string("mode", "constant") == "constant"
        if not plain or varies(before) or not (is_natural(before) and is_natural(after)):
            raise Unpaddable("it mirrors, repeats, crops or shifts an axis by the data")
        own = walk.length(x, axis)
        node.replace_input_with(0, x := walk.masked(x, [axis], fixed(filling)[0] if filling else 0))
        lengths[axis] = add.apply("Add", own, add.apply("Add", before, after))
    node.replace_input_with(1, walk.bounds_of(margins))
    return lengths


def _indices(walk: Walk, indices: ir.Value, sizes: list[Term], always: bool = False) -> ir.Value:
    """Make the padding's indices valid, and count the negative ones from the true ends."""
    add, result = walk.add, walk.cleared(indices)
    if always or any(map(varies, sizes)):
        ends = walk.counts_of(sizes) if len(sizes) > 1 else add("Squeeze", add.count(sizes[0]), [0])
        result = add.integers(result)
        result = add("Where", add("Less", result, 0), add("Add", result, ends), result)
    return result


def _gather(node: ir.Node, walk: Walk) -> Lengths:
    x, indices = operands(node, 2)
    axis, more = node.attributes.get_int("axis", 0) % rank(x), rank(indices) - 1
    node.replace_input_with(1, _indices(walk, indices, [walk.length(x, axis)]))
    around = {a + more * (a > axis): term for a, term in walk.lengths(x).items() if a != axis}
    return around | {axis + a: term for a, term in walk.lengths(indices).items()}


def _gather_elements(node: ir.Node, walk: Walk) -> Lengths:
    x, indices = operands(node, 2)
    axis, lengths = node.attributes.get_int("axis", 0) % rank(x), walk.lengths(indices)
    node.replace_input_with(1, _indices(walk, indices, [walk.length(x, axis)]))
    for other in lengths.keys() - {axis}:
        node.replace_input_with(0, x := walk.fitted(x, other, lengths[other]))
    return lengths


def _depth(node: ir.Node, walk: Walk) -> int:
    """Return how many axes of the data each index of a GatherND or a ScatterND spans."""
    depth = walk.length(operands(node, 2)[1], -1)
    if not isinstance(depth, int) or node.attributes.get_int("batch_dims"):
        raise Unpaddable("it has batch axes, or the width of its indices is not known")
    return depth


def _gather_nd(node: ir.Node, walk: Walk) -> Lengths:
    (x, indices), depth = operands(node, 2), _depth(node, walk)
    node.replace_input_with(1, _indices(walk, indices, walk.shape(x)[:depth]))
    shift = rank(indices) - 1 - depth
    return walk.lengths(indices) | {a + shift: n for a, n in walk.lengths(x).items() if a >= depth}


def _scatter_nd(node: ir.Node, walk: Walk) -> ir.Value:
    """The padding's updates go to a spare row, which is then dropped."""
    add, (x, indices, updates), depth = walk.add, operands(node, 3), _depth(node, walk)
    shape = walk.shape(x)
    for axis, term in enumerate([*walk.shape(indices)[:-1], *shape[depth:]]):
        updates = walk.fitted(updates, axis, term)
    targets, rows = _indices(walk, indices, shape[:depth], always=True), add.bound(shape[0])
    for axis, term in walk.lengths(indices).items():
        spare = add("Mul", rows, [1, *[0] * (depth - 1)])
        targets = add("Where", add.filled(term, rank(indices) - axis - 1), targets, spare)
    longer = add("Concat", x, add("Slice", x, [0], [1], [0]), axis=0)
    written = add("ScatterND", longer, targets, updates, **node.attributes)
    return walk.pad(add("Slice", written, [0], rows, [0]), walk.lengths(x))


def _scatter_elements(node: ir.Node, walk: Walk) -> ir.Value:
    add, (x, indices, updates) = walk.add, operands(node, 3)
    axis = node.attributes.get_int("axis", 0) % rank(x)
    for other, term in enumerate(walk.shape(indices)):
        updates = walk.fitted(updates, other, term)
        if other != axis and varies(term) and term != walk.length(x, other):
            raise Unpaddable("its indices may be longer than its data")
    size = walk.length(x, axis)
    targets, rows = _indices(walk, indices, [size], always=True), add.bound(size)
    for other, term in walk.lengths(indices).items():
        targets = add("Where", add.filled(term, rank(x) - other - 1), targets, rows)
    longer = add("Concat", x, add("Slice", x, [0], [1], [axis]), axis=axis)
    written = add("ScatterElements", longer, targets, updates, **node.attributes)
    return walk.pad(add("Slice", written, [0], rows, [axis]), walk.lengths(x))


def choose(node: ir.Node, walk: Walk) -> ir.Value:
    """Take the result of one of the two branches of an If, both of which have run."""
    add, (condition, *sides) = walk.add, operands(node, 3)
    if rank(sides[0]) != rank(sides[1]):
        raise Unpaddable("its branches give different numbers of axes")
    shapes, lengths = [walk.shape(side) for side in sides], dict[int, Term]()
    condition = add("Reshape", condition, [])
    full = [side for side, shape in zip(sides, shapes, strict=True) if 0 not in shape] or sides[:1]
    for axis, (a, b) in enumerate(zip(*shapes, strict=True)):
        lengths[axis] = a
        if a != b:
            count = add("Where", condition, add.count(a), add.count(b))
            room = [add.room(walk.length(side, axis)) for side in full]
            lengths[axis] = Length(count, add.bound(add.apply("Max", room[0], room[-1])))
            full = [walk.fitted(side, axis, lengths[axis]) for side in full]
    if full[0].dtype == ir.DataType.BOOL:
        chosen = add(
            "Or", add("And", condition, full[0]), add("And", add("Not", condition), full[-1])
        )
    else:
        chosen = add("Where", condition, full[0], full[-1])
    return walk.pad(chosen, lengths)


RULES = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _reshape,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
