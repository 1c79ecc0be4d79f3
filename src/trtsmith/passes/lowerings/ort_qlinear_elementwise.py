"""Elementwise operators, Softmax, Concat and Where between quantised tensors."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import operands, settings

_ARITY = {"Add": 2, "LeakyRelu": 1, "Mul": 2, "Sigmoid": 1, "Softmax": 1}


@lowering(*(f"com.microsoft::QLinear{name}" for name in (*_ARITY, "Concat", "Where")))
def ort_qlinear_elementwise(node: ir.Node, add: Form) -> ir.Value | None:
    op, add = node.op_type.removeprefix("QLinear"), add.wide
    if op == "Concat":
        scale, zero, *given = operands(node, len(node.inputs))
    elif op == "Where":
        _, *given, scale, zero = operands(node, 9)
    else:
        *given, scale, zero = operands(node, 3 * _ARITY[op] + 2)
    if (dtype := given[0].dtype) is None:
        return None
    reals = [quantised.real(add, *given[start : start + 3]) for start in range(0, len(given), 3)]
    axis = node.attributes.get_int("axis", -1)
    if op == "Softmax" and node.attributes.get_int("opset", 13) < 13:  # It spans all later axes.
        rows = add("Softmax", add("Flatten", reals[0], axis=axis), axis=1)
        result = add("Reshape", rows, add("Shape", reals[0]))
    else:
        condition = node.inputs[:1] if op == "Where" else ()
        result = add(op, *condition, *reals, **settings(node, "alpha", "axis"))
    return quantised.requantised(add, result, scale, zero, dtype)
