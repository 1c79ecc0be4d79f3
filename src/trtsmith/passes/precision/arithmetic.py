"""How much of a graph's arithmetic a choice of types leaves in the precision that was asked for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtsmith.errors import InputError
from trtsmith.formats.options.precisions import QUANTISED
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Types
from trtsmith.graph.names import source_of
from trtsmith.graph.tidy import inferred_shapes
from trtsmith.passes.precision import quantise
from trtsmith.passes.precision.account import operations
from trtsmith.passes.precision.cast import narrowable
from trtsmith.passes.precision.typing import float_type
from trtsmith.runtime.onnxruntime.probe import tensor_shapes
from trtsmith.verification.reference import Reference

_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"}


@dataclass(frozen=True)
class KeptNode:
    node: str
    operator: str
    precision: str
    reason: str


@dataclass(frozen=True)
class Mix:
    """How a graph's arithmetic is divided. Shares are of the operations at the optimal shape."""

    narrow_share: float  # In the precision that was asked for.
    kept_wide: tuple[KeptNode, ...]
    evaluations: int
    calibrator: str | None


class Arithmetic:
    def __init__(
        self, model: ir.Model, precision: str, reference: Reference, runnable: bool
    ) -> None:
        self.nodes = {str(node.name): node for node in model.graph.all_nodes()}
        self.dtype, self._costs = float_type(precision), dict[str, int]()
        self.units, self.layers = list[str](), list[str]()  # What can be 16-bit; quantized.
        first = reference.shortened(reference.cases[0], 1)
        if precision != "fp32":
            shapes = (
                tensor_shapes(model, first.inputs)
                if runnable or precision in QUANTISED
                else inferred_shapes(model, first.shapes)
            )
            self._costs = {name: operations(node, shapes) for name, node in self.nodes.items()}
            self.units = [str(node.name) for node in narrowable(model, self.dtype)]
        if precision in QUANTISED:
            self.layers = [str(node.name) for node in quantise.layers(model)]
            if not self.layers:
                raise InputError(
                    f"The model has no convolution or matrix product with FP32 weights to put in "
                    f"{precision}. Use --precision fp16."
                )
        self.by_input_value = sum(self._costs.values()) / max(first.size, 1)

    def narrow(self, types: Types) -> list[str]:
        return [name for name in self.units if name not in types.wide]

    def quantised(self, types: Types) -> list[str]:
        floating = types.unquantised | types.wide
        return [name for name in self.layers if name not in floating]

    def is_heavy(self, name: str) -> bool:
        return self.nodes[name].op_type in _HEAVY

    def cheap_first(self, names: Sequence[str]) -> list[str]:
        return sorted(names, key=lambda name: self._costs[name] if self.is_heavy(name) else 0)

    def share(self, names: Collection[str]) -> float:
        total = sum(self._costs.values())
        return sum(self._costs[name] for name in names) / total if total else 1.0

    def narrow_share(self, types: Types) -> float:
        if types.precision == "fp32":
            return 0.0
        own = (name for name, node in self.nodes.items() if node.outputs[0].dtype == self.dtype)
        return self.share(self.quantised(types) if self.layers else {*self.narrow(types), *own})

    def mix(self, recipe: Recipe, evaluations: int = 0, calibrator: str | None = None) -> Mix:
        widened = (name for w in recipe.workarounds if w.way == "widen" for name in w.nodes)
        names = {source_of(name, self.nodes) for name in widened} & {*self.units}
        wide = dict.fromkeys(names, "the engine missed with it in 16 bits") | recipe.types.wide
        types = replace(recipe.types, wide=wide)
        kept = {name: ("fp16", reason) for name, reason in types.unquantised.items()}
        kept |= {name: ("fp32", reason) for name, reason in types.wide.items()}
        nodes = (KeptNode(n, node.op_type, *kept[n]) for n, node in self.nodes.items() if n in kept)
        return Mix(self.narrow_share(types), tuple(nodes), evaluations, calibrator)
