"""A tanh GELU of a convolution's result runs before that becomes tokens, as in SegFormer.

TensorRT-RTX then has it as a step of the convolution's kernel.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import gelu_steps, repeated, sole_reader
from trtsmith.passes.rewrites.token_maps import token_maps


@rewrite(order=147, by_layer=False)
def map_gelu(node: ir.Node, add: Form) -> bool:
    if node.op_type != "Conv":
        return False
    moves, tokens = list[ir.Node](), node.outputs[0]
    while move := sole_reader(tokens, "Transpose") or sole_reader(tokens, "Reshape"):
        moves, tokens = [*moves, move], move.outputs[0]
    if not (moves and tokens.shape and (steps := gelu_steps(tokens))):
        return False
    add = add.at(steps[-1])  # Behind the constants that the steps read.
    activated = repeated(add, steps, {tokens: node.outputs[0]})
    add.editor.replace(steps[-1], moved := repeated(add, moves, {node.outputs[0]: activated}))
    if last := moved.producer():  # That rule had left tokens that several nodes read.
        token_maps.at(add.at(last))
    return True
