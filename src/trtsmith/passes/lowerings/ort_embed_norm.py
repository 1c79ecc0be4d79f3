"""BERT's three embeddings and their layer norm, from floats or from stored integers."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import count_to, number, operands, plus, size_of


@lowering("com.microsoft::EmbedLayerNormalization", "com.microsoft::QEmbedLayerNormalization")
def ort_embed_norm(node: ir.Node, add: Form) -> Sequence[ir.Value]:
    ids, segments, *weights, mask, positions = operands(node, 9)
    if node.op_type.startswith("Q"):
        positions, scales, zeros = None, operands(node, 13)[8:], operands(node, 18)[13:]
        weights = [
            each and quantised.real(add, each, scale, zero)
            for each, scale, zero in zip(weights, scales, zeros, strict=True)
        ]
    words, places, kinds, gamma, beta = weights
    positions = positions or count_to(add, size_of(add, ids, 1))
    total = add("Add", add("Gather", words, ids), add("Gather", places, positions))
    total = plus(add, total, segments and add("Gather", kinds, segments))
    epsilon = float(number(node, "epsilon", 1e-12))
    result = add("LayerNormalization", total, gamma, beta, epsilon=epsilon)
    if mask is None:
        counted = add("Mul", ids, np.int32(0))
    else:
        counted = add("Cast", add("Equal", mask, np.int32(1)), to=int(ir.DataType.INT32))
    return result, add("ReduceSum", counted, [1], keepdims=0), total
