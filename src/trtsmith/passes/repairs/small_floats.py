"""Floats of 8 and 4 bits are carried in FP32, and a Cast to one still rounds to its values.

TensorRT has these types only inside Q/DQ, and most of them not at all.
"""

import functools
import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtsmith.core.tensors import some_names
from trtsmith.graph.describe import MOVERS
from trtsmith.graph.edit import WIDE, Add, Editor
from trtsmith.graph.passes import Context
from trtsmith.passes.repairs import repair
from trtsmith.passes.repairs.retyping import bound_names, retype, values_of

_Type = ir.DataType
_PAST_THE_LARGEST = {  # What a Cast that does not saturate gives there. FP4 always saturates.
    _Type.FLOAT8E4M3FN: np.nan,
    _Type.FLOAT8E4M3FNUZ: np.nan,
    _Type.FLOAT8E5M2: np.inf,
    _Type.FLOAT8E5M2FNUZ: np.nan,
    _Type.FLOAT4E2M1: None,
}
_CASTS = {"Cast", "CastLike"}


@repair(order=60)
def small_floats(model: ir.Model, _: Context) -> str | None:
    for old in _PAST_THE_LARGEST:
        values = list(values_of(model, old))
        nodes = {node for v in values for node in (v.producer(), *v.consumers()) if node}
        if values and all(node.op_type in MOVERS | _CASTS | {"Shape"} for node in nodes):
            editor, bound = Editor(model), bound_names(set(values), model)
            retype(values, _Type.FLOAT)
            for value in values:
                if (node := value.producer()) and node.op_type in _CASTS:
                    node.name = editor.name(f"{node.name}{WIDE}{node.op_type}")
                    editor.replace(
                        node, _rounded(node, functools.partial(editor.before, node), old)
                    )
            also = f", also for {some_names(bound)}" if bound else ""
            return f"TensorRT cannot cast {old.numpy()}, so float32 holds its values{also}."
    return None


def _rounded(cast: ir.Node, add: Add, dtype: ir.DataType) -> ir.Value:
    facts, number = ml_dtypes.finfo(dtype.numpy()), np.float32
    least, most = number(facts.smallest_normal), number(facts.max)
    steps = np.exp2(np.arange(math.log2(least), math.log2(most))).astype(number) * number(facts.eps)
    x = add("Cast", cast.inputs[0], to=int(_Type.FLOAT))
    size = add("Abs", x)
    # The logarithm may miss beside a power of two, but there both steps round to that power.
    within = add("Where", add("Less", size, most), add("Max", size, least), most)
    octave = add("Mul", add("Log", add("Div", within, least)), number(1 / math.log(2)))
    step = add("Gather", steps, add("Cast", octave, to=int(_Type.INT64)))
    rounded = add("Mul", add("Round", add("Div", size, step)), step)
    beyond = None if cast.attributes.get_int("saturate", 1) else _PAST_THE_LARGEST[dtype]
    size = add("Where", add("Greater", rounded, most), number(beyond or most), rounded)
    return add("Where", add("Less", x, number(0)), add("Neg", size), size)
