"""Sequences that pass through a Loop, an If or a SequenceMap."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import bodies, is_collection
from trtsmith.graph.inlining import insert_graph
from trtsmith.passes.repairs.sequences.contents import (
    Earlier,
    Follower,
    Rows,
    element_rank,
    length,
    listed,
    rank_of,
    stacked,
)


def _carried(loop: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value, ir.Value, ir.Value]]:
    """Yield each carried sequence: before the loop, into the body, out of it, and afterwards."""
    body = bodies(loop)[0]
    stations = zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], loop.outputs, strict=False)
    return (each for each in stations if is_collection(each[0]))


def _element_type(sequence: ir.Value) -> ir.TensorType | None:
    return None if sequence.dtype is None else ir.TensorType(sequence.dtype)


def _unchanged(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return value


def enter_loop(loop: ir.Node, follower: Follower) -> None:
    for before, taken, given, _ in _carried(loop):
        if (contents := follower.of(before)) is not None:
            follower.held[taken] = contents if _unchanged(given) is taken else [Earlier()]


def _leave_loop(loop: ir.Node, follower: Follower) -> None:
    """Collect, as a scan output, what each round appends."""
    for before, taken, given, after in list(_carried(loop)):
        first, start, end = follower.of(before), follower.of(taken), follower.of(given)
        if first is None or start is None or end is None:
            continue
        if _unchanged(given) is taken:
            follower.held[after] = first
            continue
        add, rank = follower.adding(_end_of(bodies(loop)[0], follower)), element_rank(end)
        if start[0] not in end[:1] or rank is None or not (rows := stacked(end[1:], add)):
            continue
        rows.type = _element_type(given)
        rounds = _new_output(loop, [rows], follower)
        add = follower.adding(_mark_after(loop, rounds, follower))
        sizes = add("Slice", add("Shape", rounds), [2], [2 + rank])
        flat = add("Reshape", rounds, add("Concat", [-1], sizes, axis=0))
        follower.held[after] = [*first, Rows(flat, rank, None)]


def _mark_after(node: ir.Node, value: ir.Value, follower: Follower) -> ir.Node:
    """Add a node that nothing reads, as new nodes can only go ahead of another."""
    node.append(mark := ir.node("Identity", [value], name=follower.editor.name(f"{node.name}/end")))
    mark.outputs[0].name = follower.editor.name(f"{mark.name}_output")
    return mark


def _end_of(body: ir.Graph, follower: Follower) -> ir.Node:
    return _mark_after(body[-1], body.outputs[0], follower)


def _new_output(node: ir.Node, results: Sequence[ir.Value], follower: Follower) -> ir.Value:
    for body, result in zip(bodies(node), results, strict=True):
        body.outputs.append(result)
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = follower.editor.name(f"{node.name}/elements")
    return node.outputs[-1]


def _leave_if(node: ir.Node, follower: Follower) -> None:
    """Return each element by itself, where both branches give equally many."""
    for index, value in enumerate(list(node.outputs)):
        sides = []
        for body in bodies(node) if is_collection(value) else ():
            add = follower.adding(_end_of(body, follower))
            if (elements := listed(follower.of(body.outputs[index]), add)) is not None:
                sides.append([(add("Identity", each), rank_of(each)) for each in elements])
        if len(sides) == 2 and len(sides[0]) == len(sides[1]):
            follower.held[value] = held = []
            for (one, rank), (other, _) in zip(*sides, strict=True):
                one.type = other.type = _element_type(value)
                held.append(_new_output(node, [one, other], follower))
                held[-1].shape = None if rank is None else ir.Shape([None] * rank)


def _leave_map(node: ir.Node, follower: Follower) -> None:
    """Repeat the body for each element or, if their number is not known, loop over them."""
    add, body = follower.adding(node), bodies(node)[0]
    columns = {v: listed(follower.of(v), add) for v in node.inputs if v and is_collection(v)}
    if None in columns.values():
        _map_in_a_loop(node, follower)
        return
    results = []
    for row in zip(*(column or () for column in columns.values()), strict=False):
        chosen = dict(zip(columns, row, strict=True))
        taken = [chosen.get(value, value) for value in node.inputs if value]
        copy = body.clone(allow_outer_scope_values=True)
        results.append(insert_graph(node, copy, taken, follower.editor))
    for index, value in enumerate(node.outputs):
        follower.held[value] = [each[index] for each in results]


def _map_in_a_loop(node: ir.Node, follower: Follower) -> None:
    add, body, name = follower.adding(node), bodies(node)[0], follower.editor.name
    tables = {v: stacked(follower.of(v), add) for v in node.inputs if v and is_collection(v)}
    if None in tables.values() or None in (ranks := [rank_of(v) for v in body.outputs]):
        return
    step = ir.val(name(f"{node.name}/step"), ir.DataType.INT64, [])
    go, more = (ir.val(name(f"{node.name}/go"), ir.DataType.BOOL, []) for _ in range(2))
    last = ir.node("Identity", [go], outputs=[more], name=name(f"{node.name}/more"))
    rounds = ir.Graph([step, go], [more], nodes=[last], name=name(f"{node.name}/body"))
    inner = follower.adding(last)
    taken = [inner("Gather", tables[v], step) if v in tables else v for v in node.inputs if v]
    copy = body.clone(allow_outer_scope_values=True)
    results = [inner("Identity", v) for v in insert_graph(last, copy, taken, follower.editor)]
    count = length(follower.of(node.inputs[0]) or (), add)
    loop = add("Loop", count, np.bool_(True), body=rounds).producer()
    assert loop is not None
    loop.resize_outputs(0)
    for value, result, rank in zip(node.outputs, results, ranks, strict=True):
        result.type = _element_type(value)
        follower.held[value] = [Rows(_new_output(loop, [result], follower), rank or 0, None)]


LEAVERS = {"Loop": _leave_loop, "If": _leave_if, "SequenceMap": _leave_map}


def drop_sequences(node: ir.Node) -> bool:
    """Take the sequences out of a Loop's or an If's results, once nothing reads any."""
    places = [index for index, value in enumerate(node.outputs) if is_collection(value)]
    if node.op_type not in ("Loop", "If") or not places or node.graph is None:
        return False
    inputs, is_loop = list(node.inputs), node.op_type == "Loop"
    for index, body in itertools.product(reversed(places), bodies(node)):
        body.outputs.pop(index + is_loop)
        if is_loop:
            body.inputs.pop(index + 2)
            del inputs[index + 2]
    kept = [value for value in node.outputs if not is_collection(value)]
    rebuilt = ir.node(node.op_type, inputs, node.attributes, num_outputs=len(kept), name=node.name)
    for old, new in zip(kept, rebuilt.outputs, strict=True):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    node.prepend(rebuilt)
    node.resize_inputs(0)
    node.graph.remove(node)
    return True
