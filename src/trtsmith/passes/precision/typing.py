"""Gives a graph the types that a recipe names."""

from dataclasses import dataclass, field

import onnx_ir as ir

from trtsmith.formats.options.precisions import QUANTISED
from trtsmith.formats.records import Types
from trtsmith.graph.passes import ANYWHERE, Change, Context, Edit, Pass
from trtsmith.graph.tidy import raise_opset
from trtsmith.passes.precision import quantise
from trtsmith.passes.precision.cast import Converted, narrow
from trtsmith.passes.precision.recurrent_inputs import with_casts_held_off

_BF16_OPSET = 22  # The first with BF16 convolutions and pooling.


def float_type(precision: str) -> ir.DataType:
    """Return the 16-bit type of what is neither FP32 nor quantized."""
    return ir.DataType.BFLOAT16 if precision == "bf16" else ir.DataType.FLOAT16


def at_opset_for(precision: str, source: ir.Model) -> ir.Model:
    """Return the tidy model at an opset that can express this precision."""
    opset = _BF16_OPSET if precision == "bf16" else 0
    has_qdq = any(node.op_type == "DequantizeLinear" for node in source.graph.all_nodes())
    if precision in QUANTISED or (has_qdq and precision == "fp16"):
        opset = quantise.OPSET
    if source.opset_imports.get("", opset) >= opset:
        return source
    raise_opset(model := source.clone(), opset, precision.upper())
    return model


@dataclass(frozen=True, kw_only=True)
class Typing(Pass):
    phase = "precision"
    name: str = "types"
    types: Types
    converted: Converted = field(default_factory=dict)  # Weights that graphs may share.

    def __call__(self, source: ir.Model, context: Context = ANYWHERE) -> Edit:
        model = with_casts_held_off(self._typed(at_opset_for(self.types.precision, source)))
        return Edit(model, () if model is source else (Change(self.name),))

    def _typed(self, model: ir.Model) -> ir.Model:
        types, dtype = self.types, float_type(self.types.precision)
        if types.precision == "fp32":
            return model
        if types.precision not in QUANTISED:
            return narrow(model, dtype, types.wide, types.fp16_io, self.converted)
        skip = types.unquantised | types.wide
        model = quantise.quantise(model, types.precision, types.ranges, skip)
        wide = quantise.scaled_in_fp32(model).union(types.wide)
        return narrow(model, dtype, wide, types.fp16_io)


def in_precision(precision: str, model: ir.Model) -> ir.Model:
    """Convert every node that can be, with no search."""
    return Typing(types=Types(precision))(model).model
