"""Gives a graph the types that a recipe names."""

from dataclasses import dataclass

import onnx_ir as ir

from trtsmith.formats.options.precisions import QUANTISED
from trtsmith.formats.records import RecipeRecord
from trtsmith.graph.tidy import raise_opset
from trtsmith.passes.precision import quantise
from trtsmith.passes.precision.cast import Converted, narrow
from trtsmith.passes.precision.recurrent_inputs import with_casts_held_off

_BF16_OPSET = 22  # The first with BF16 convolutions and pooling.


@dataclass(frozen=True)
class Recipe(RecipeRecord):
    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType.BFLOAT16 if self.precision == "bf16" else ir.DataType.FLOAT16

    def prepare(self, source: ir.Model) -> ir.Model:
        """A tidy model, at an opset that can express this precision."""
        opset = _BF16_OPSET if self.precision == "bf16" else 0
        has_qdq = any(node.op_type == "DequantizeLinear" for node in source.graph.all_nodes())
        if self.precision in QUANTISED or (has_qdq and self.precision == "fp16"):
            opset = quantise.OPSET
        if source.opset_imports.get("", opset) >= opset:
            return source
        raise_opset(model := source.clone(), opset, self.precision.upper())
        return model

    def apply(self, prepared: ir.Model, converted: Converted | None = None) -> ir.Model:
        return with_casts_held_off(self._typed(prepared, converted))

    def _typed(self, prepared: ir.Model, converted: Converted | None) -> ir.Model:
        if self.precision == "fp32":
            return prepared
        if self.precision not in QUANTISED:
            return narrow(prepared, self.dtype, self.wide, self.fp16_io, converted)
        skip = self.unquantised | self.wide
        model = quantise.quantise(prepared, self.precision, self.ranges, skip)
        wide = quantise.scaled_in_fp32(model).union(self.wide)
        return narrow(model, self.dtype, wide, self.fp16_io)
