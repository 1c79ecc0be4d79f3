"""Writes out the first turns of suppression's loop, which are all that a usual frame needs."""

import numpy as np
import onnx_ir as ir

from trtsmith.formats.padding import TURNS, need_name
from trtsmith.graph.edit import DECODING, WIDE, Editor
from trtsmith.graph.inlining import insert_graph
from trtsmith.graph.passes import Context, GraphPass
from trtsmith.graph.tidy import drop_unused

_TURNS = 2  # One more than a frame needs changes none of its boxes.


def _loop(model: ir.Model) -> ir.Node | None:
    loops = (node for node in model.graph if node.op_type == "Loop")
    return next((node for node in loops if str(node.name).startswith(DECODING + WIDE)), None)


def _unroll(model: ir.Model, _: Context) -> str:
    """A further output tells where the loop would have gone on."""
    loop, editor = _loop(model), Editor(model)
    assert loop is not None
    carried = [value for value in loop.inputs[1:] if value]
    for turn in range(_TURNS):
        body = loop.attributes["body"].as_graph().clone(allow_outer_scope_values=True)
        carried = insert_graph(loop, body, [editor.constant(loop, turn), *carried], editor)
    goes_on, *results = carried
    needed = editor.before(loop, "Where", goes_on, np.int32(_TURNS + 1), np.int32(_TURNS))
    needed.name, needed.dtype = need_name(TURNS, _TURNS), ir.DataType.INT32
    needed.shape = ir.Shape([])
    model.graph.outputs.append(needed)
    for old, new in zip(loop.outputs, results, strict=True):
        old.replace_all_uses_with(new)
    model.graph.remove(loop, safe=True)
    drop_unused(model)
    return f"The first {_TURNS} turns of suppression take the place of its loop."


class _Unrolling(GraphPass):
    phase = "steps"


UNROLL = _Unrolling(name="unroll", rule=_unroll, when=lambda model: _loop(model) is not None)
