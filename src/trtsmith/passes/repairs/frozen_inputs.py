"""An input that the user gave a value becomes a constant."""

import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import quoted
from trtsmith.formats.records import Repair


def with_frozen_inputs(source: ir.Model, values: Arrays) -> tuple[ir.Model, Repair]:
    model = source.clone()
    for value in [value for value in model.graph.inputs if value.name in values]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(values[str(value.name)], name=value.name)
        value.shape = ir.Shape(values[str(value.name)].shape)
        model.graph.register_initializer(value)
    model.ir_version = max(model.ir_version, 4)
    return model, Repair("frozen-inputs", f"Frozen, and so no longer an input: {quoted(values)}.")
