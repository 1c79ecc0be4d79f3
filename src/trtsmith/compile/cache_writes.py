"""Has TensorRT write a token into a bundle's cache in place, where the graph makes a new cache.

Only the builder sees this form: it needs opset 24, which not every onnx and ONNX Runtime has.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtsmith.formats.generation import NEXT, STATE
from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import drop_unused


def cache_writes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Yield each Where that puts a token into `state.X` and gives `next.X`, with its places."""
    for result in model.graph.outputs:
        if not (node := result.producer()) or node.op_type != "Where" or node.domain:
            continue
        here, token, cache = node.inputs
        assert here is not None and token is not None and cache is not None
        if not (cache.is_graph_input() and str(cache.name).startswith(STATE)):
            continue
        if result.name != NEXT + str(cache.name).removeprefix(STATE) or len(cache.uses()) != 1:
            continue
        if cache.shape is None or len(cache.shape) != 4 or not cache.shape.is_static():
            continue
        rows, heads, length, width = cache.shape.numpy()
        if token.shape == (rows, heads, 1, width) and (places := _places(here, rows, length)):
            yield node, places


def _places(here: ir.Value, rows: int, length: int) -> ir.Value | None:
    """Return each row's place, if it is sure to lie within the cache. TensorRT does not check."""
    if not (test := here.producer()) or test.op_type != "Equal":
        return None
    every, places = constant(test.inputs[0]), test.inputs[1]
    if every is None or not np.array_equal(every, np.arange(length)[:, None]):
        return None
    if places is None or places.shape != (rows, 1, 1, 1):
        return None
    maker = places.producer()
    while maker and maker.op_type in ("Reshape", "Unsqueeze") and maker.inputs[0]:
        maker = maker.inputs[0].producer()
    if not maker or maker.op_type != "Clip" or len(maker.inputs) != 3:
        return None
    low, high = map(constant, maker.inputs[1:])
    return places if low is not None and high is not None and 0 <= low <= high < length else None


def in_place(source: ir.Model) -> ir.Model:
    """Return the model with TensorScatter for each such write. The parser takes it at any opset."""
    if not any(cache_writes(source)):
        return source
    model, indices = source.clone(), dict[ir.Value, ir.Value]()
    editor, writes = Editor(model), dict(cache_writes(model))
    for node in [each for each in model.graph if each in writes]:
        if (places := writes[node]) not in indices:
            flat = editor.before(node, "Reshape", places, [-1])
            indices[places] = editor.cast_before(node, flat, ir.DataType.INT32)
        _, token, cache = node.inputs
        editor.replace(node, editor.before(node, "TensorScatter", cache, token, indices[places]))
    drop_unused(model)
    return model
