"""How many values a layer sums for each of its results."""

import math

import onnx_ir as ir


def fan_in(node: ir.Node, place: int) -> float:
    """Count the terms of each sum that the node makes with this input, if it is stored."""
    if (operand := node.inputs[place]) is None or operand.const_value is None:
        return 0
    given, sizes = node.attributes, operand.const_value.shape.numpy()
    match node.op_type, place:
        case "Conv", 1:
            return math.prod(sizes[1:])
        case "ConvTranspose", 1:
            apart = math.prod(given.get_ints("strides", [])) * given.get_int("group", 1)
            return sizes[0] * math.prod(sizes[2:]) / apart
        case "Gemm" | "MatMul", 0:
            return sizes[0 if given.get_int("transA") else -1]
        case "Gemm" | "MatMul", 1:
            return sizes[-2:][1 if given.get_int("transB") else 0]
        case "Einsum", _:
            taken, arrow, kept = given.get_string("equation", "").replace(" ", "").partition("->")
            before, _, after = taken.split(",")[place].partition("...")
            axes = dict(zip(before, sizes, strict=False))
            axes |= zip(reversed(after), reversed(sizes), strict=False)
            summed = [
                n for a, n in axes.items() if (a not in kept if arrow else taken.count(a) > 1)
            ]
            return math.prod(summed) if summed else 0
    return 0
