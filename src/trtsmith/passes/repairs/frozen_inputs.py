"""An input that the user gave a value becomes a constant."""

import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import quoted
from trtsmith.graph.passes import Context
from trtsmith.passes.repairs import RepairPass, repair


def freezing(values: Arrays) -> RepairPass:
    @repair(by_source=True)
    def frozen_inputs(model: ir.Model, _: Context) -> str:
        for value in [value for value in model.graph.inputs if value.name in values]:
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(values[str(value.name)], name=value.name)
            value.shape = ir.Shape(values[str(value.name)].shape)
            model.graph.register_initializer(value)
        model.ir_version = max(model.ir_version, 4)
        return f"Frozen, and so no longer an input: {quoted(values)}."

    return frozen_inputs
