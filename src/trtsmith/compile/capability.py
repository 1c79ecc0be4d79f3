"""Telling a precision that TensorRT cannot build from a model that it cannot build."""

from collections.abc import Set
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.errors import BuildError, UnavailableError
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.precisions import CALIBRATED, TOLERANCES
from trtsmith.formats.records import Types
from trtsmith.graph.describe import precision_of
from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.typing import Typing

_PROBES = {  # What to call them, the operators that they stand for, and the shapes of x and w.
    "Conv": ("convolutions", {"Conv", "ConvTranspose"}, [1, 32, 8, 8], [32, 32, 3, 3]),
    "MatMul": ("matrix products", {"MatMul", "Gemm"}, [32, 32], [32, 32]),
}
_SUPPRESSION = """<ir_version: 10, opset_import: ["" : 17]>
g (float[1,8,4] boxes, float[1,1,8] scores) => (int64[K,3] kept) <int64[1] most = {4}> {
    kept = NonMaxSuppression(boxes, scores, most)
}"""


def can_build(builder: Builder, precision: str, op: str, **settings: Any) -> bool:
    data_shape, weight_shape = _PROBES[op][2:]
    data = ir.val("x", ir.DataType.FLOAT, data_shape)
    weight = ir.val("w", const_value=ir.tensor(np.full(weight_shape, 0.5, np.float32), name="w"))
    node = ir.node(op, [data, weight], outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph(
        [data], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 22}, name="g"
    )
    typing = Typing(types=Types(precision, ranges={"x": 1.0}))
    return _builds(builder, typing(tidy(ir.Model(graph, ir_version=10))).model, **settings)


def _can_refit(builder: Builder) -> bool:
    return can_build(builder, "fp16", "Conv", strip_weights=True)


def require_abilities(builder: Builder, spec: BuildSpec) -> None:
    """Refuse, before any work, the options that this machine cannot honour."""
    if (builder.settings.refit or builder.settings.strip_weights) and not _can_refit(builder):
        raise UnavailableError(
            f"{builder.toolchain.title} cannot strip or refit weights on this machine. "
            "Leave those options out, or build with TensorRT proper."
        )
    timing = "--tune" if spec.tune else "--layer-seconds" if spec.layer_seconds else None
    if timing and not builder.toolchain.runs_here:
        raise UnavailableError(
            f"{timing} times engines, so it needs a GPU that they are built for. "
            "Leave it out, or build on the target machine."
        )


def can_suppress(builder: Builder) -> bool:
    """Tell whether NonMaxSuppression builds."""
    return _builds(builder, ir.from_onnx_text(_SUPPRESSION))


def _builds(builder: Builder, model: ir.Model, **settings: Any) -> bool:
    try:
        builder.build(model, (), **settings)
    except BuildError:
        return False
    return True


def lacking(builder: Builder, operators: Set[str], precision: str) -> set[str]:
    """Return those of the operators whose kind of layer cannot be built in this precision."""
    if precision in ("fp32", "fp16") or builder.settings.workspace is not None:
        return set()
    failing = (op for op in _probes_for(operators) if not can_build(builder, precision, op))
    return {name for op in failing for name in _PROBES[op][1] & operators}


def _probes_for(operators: Set[str]) -> list[str]:
    return [op for op, (_, members, _, _) in _PROBES.items() if members & operators]


def lack_in_words(builder: Builder, lacked: Set[str], precision: str) -> str:
    kinds, toolchain = (_PROBES[op][0] for op in _probes_for(lacked)), builder.toolchain
    return (
        f"{toolchain.title} cannot build {' or '.join(kinds)} in {precision} for the target "
        f"{', '.join(toolchain.targets)}"
    )


def refusal(
    builder: Builder, graph: ir.Model, lacked: Set[str], precision: str
) -> UnavailableError:
    used = _probes_for({node.op_type for node in graph.graph})
    others = (p for p in TOLERANCES if p not in ("auto", precision))
    able = [p for p in others if all(can_build(builder, p, op) for op in used)]
    return UnavailableError(
        f"{lack_in_words(builder, lacked, precision)}. It can build this model's layers in "
        f"{', '.join(able)}. Choose one of those, leave these layers float with "
        f"--keep-wide {min(lacked)}, or try a newer TensorRT or another --target."
    )


def refusal_of(builder: Builder, graph: ir.Model) -> UnavailableError | None:
    """Return an error if the graph has a kind of layer that cannot be built in its precision."""
    precision = precision_of(graph)
    operators = {
        node.op_type
        for node in graph.graph
        if precision not in CALIBRATED
        or any(each.op_type == "DequantizeLinear" for each in node.predecessors())
    }
    lacked = lacking(builder, operators, precision)
    return refusal(builder, graph, lacked, precision) if lacked else None
