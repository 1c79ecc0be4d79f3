"""Nodes that stay wide whatever the samples show, because other inputs would break them."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtsmith.core.tensors import is_mask
from trtsmith.graph.describe import MOVERS, constant, stored_state
from trtsmith.graph.edit import DECODING, FRAMING, WIDE
from trtsmith.graph.fan_in import fan_in
from trtsmith.passes.precision.bounds import ValueBounds

_CARRIERS = MOVERS | {"Add", "Sub", "Sum", "Neg", "Max", "Min", "Cast"}
_SUMS = {"ReduceMean", "ReduceSum", "GlobalAveragePool", "AveragePool"}
_DENOMINATOR = _CARRIERS | _SUMS | {"Sqrt", "Pow", "Reciprocal", "Clip"}
_LACK_BFLOAT16 = {"GRU", "GlobalLpPool", "HardSwish", "LpNormalization", "LpPool", "Mish"}
_LEAST_FAN_IN = 16  # A product over fewer values may be one of coordinates or angles.


def guarded(model: ir.Model, dtype: ir.DataType) -> dict[str, str]:
    """The reason for each guarded node, by name."""
    nodes = list(model.graph.all_nodes())
    groups = {
        f"TensorRT's parser rejects it in {dtype.name.lower()}": {
            node for node in nodes if _fails_to_parse(node, dtype)
        },
        "prepares frames or decodes outputs": {
            node for node in nodes if str(node.name).startswith((FRAMING + WIDE, DECODING + WIDE))
        },
        "is a step of a lowered operator that needs all of its digits": {
            node for node in nodes if WIDE in str(node.name)
        },
        "computes sizes or positions from a shape": _shape_arithmetic(nodes),
        f"carries a constant too large for {dtype.name.lower()}, such as a mask": _masks(
            nodes, dtype
        ),
        "carries an integer input, which may be too large to round": _downstream(
            _casts_of_integers(model), lambda node: node.op_type in _CARRIERS or _scales(node)
        ),
        "carries state from call to call, where its rounding would add up": _state_paths(model),
        "is part of an angle, whose absolute error matters": _angles(nodes),
    }
    if dtype == ir.DataType.FLOAT16:  # BF16 has the range of FP32.
        groups["is part of a sum of squares, which overflows easily"] = _downstream(
            filter(_sums_squares, nodes), _builds_denominator
        )
        groups["carries a constant too small for float16, such as an epsilon"] = _downstream(
            (node for node in nodes if any(map(_underflows, _constants(node)))), _builds_denominator
        )
    return {str(n.name): reason for reason, group in reversed(groups.items()) for n in group}


def _fails_to_parse(node: ir.Node, dtype: ir.DataType) -> bool:
    """Tell whether the parser spells it out with FP32 constants, or lacks the type for it."""
    if node.op_type in ("GRU", "LSTM", "RNN") and any(node.inputs[4:5]):  # It has lengths.
        return True
    lacking = _LACK_BFLOAT16 if dtype == ir.DataType.BFLOAT16 else ()
    return node.op_type == "MeanVarianceNormalization" or node.op_type in lacking


def _masks(nodes: list[ir.Node], dtype: ir.DataType) -> set[ir.Node]:
    """Find the nodes that a huge constant reaches. It goes nowhere from a mask of nothing."""
    seeds = [node for node in nodes if any(_overflows(c, dtype) for c in _constants(node))]
    bounds = ValueBounds(nodes if seeds else ())

    def stays_small(node: ir.Node) -> bool:
        ends = np.array(bounds[node.outputs[0]])
        return bool(np.isfinite(ends).all()) and not _overflows(ends, dtype)

    carriers = _CARRIERS | {"Mul", "ConstantOfShape"}
    return _downstream(
        (node for node in seeds if not (node.op_type == "Where" and stays_small(node))),
        lambda node: node.op_type in carriers and not stays_small(node),
    )


def _constants(node: ir.Node) -> Iterator[np.ndarray]:
    arrays = [constant(value) for value in node.inputs]
    if node.op_type == "ConstantOfShape" and (fill := node.attributes.get_tensor("value")):
        arrays.append(fill.numpy())
    return (array for array in arrays if array is not None and array.dtype == np.float32)


def _overflows(array: np.ndarray, dtype: ir.DataType) -> bool:
    """Half the largest value counts: two such masks added together already overflow."""
    limit = float(ml_dtypes.finfo(dtype.numpy()).max) / 2
    return bool(np.abs(array).max(initial=0, where=np.isfinite(array)) > limit)


def _underflows(array: np.ndarray) -> bool:
    return array.size == 1 and 0 < abs(array.item()) < 2e-6  # FP16's steps there are 6e-8.


def _is_square(node: ir.Node) -> bool:
    if node.op_type == "Pow":
        exponent = constant(node.inputs[1])
        return exponent is not None and bool((exponent >= 2).all())
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _sums_squares(node: ir.Node) -> bool:
    if not _is_square(node):
        return node.op_type in ("ReduceL2", "ReduceSumSquare")
    readers = _downstream([node], lambda other: other is node or other.op_type in MOVERS)
    return any(reader.op_type in _SUMS for reader in readers)


def _builds_denominator(node: ir.Node) -> bool:
    """False at the node that finally divides by the value, or multiplies with its inverse."""
    return _scales(node) or node.op_type in _DENOMINATOR or _sums_squares(node)


def _scales(node: ir.Node) -> bool:
    return node.op_type in ("Mul", "Div") and any(constant(v) is not None for v in node.inputs)


def _casts_of_integers(model: ir.Model) -> Iterator[ir.Node]:
    """Where ids, counts or time steps become floats. Masks hold only 0 and 1."""
    integers = (ir.DataType.INT32, ir.DataType.INT64)
    inputs = (v for v in model.graph.inputs if v.dtype in integers and not is_mask(str(v.name)))
    readers = _downstream(
        (node for value in inputs for node in value.consumers()),
        lambda node: node.outputs[0].dtype in integers and node.op_type not in ("Shape", "Size"),
    )
    return (n for n in readers if n.op_type == "Cast" and n.outputs[0].dtype == ir.DataType.FLOAT)


def _downstream(seeds: Iterable[ir.Node], passes_on: Callable[[ir.Node], bool]) -> set[ir.Node]:
    return _spread(seeds, lambda node: node.successors() if passes_on(node) else ())


def _angles(nodes: list[ir.Node]) -> set[ir.Node]:
    """A time step of 999 times a frequency is off by a quarter of a radian in FP16."""
    linear = _CARRIERS | {"Mul", "Div"}
    return _spread(
        (node for node in nodes if node.op_type in ("Sin", "Cos", "Tan")),
        lambda node: (other for other in node.predecessors() if other.op_type in linear),
    )


def _state_paths(model: ir.Model) -> set[ir.Node]:
    """Find the steps from old state to new that pass no layer. In FP16 a counter stops at 2048."""
    state, graph = stored_state(model), model.graph
    outputs = {carry.output for carry in state.values()}
    linear = _CARRIERS | {"Mul", "Div", "Mod", "Clip", "CumSum", "ScatterElements", "ScatterND"}

    def along(nodes: Iterable[ir.Node | None]) -> list[ir.Node]:
        return [node for node in nodes if node and node.op_type in linear]

    readers = along(n for value in graph.inputs if value.name in state for n in value.consumers())
    writers = along(value.producer() for value in graph.outputs if value.name in outputs)
    after = _spread(readers, lambda node: along(node.successors()))
    return after & _spread(writers, lambda node: along(node.predecessors()))


def _spread(
    seeds: Iterable[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> set[ir.Node]:
    found = set(seeds)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def _is_layer(node: ir.Node) -> bool:
    """Tell whether it is a convolution or a matrix product with weights, and so gives features."""
    is_product = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    return is_product and fan_in(node, 1) >= _LEAST_FAN_IN


def _shape_arithmetic(nodes: list[ir.Node]) -> set[ir.Node]:
    """The nodes that depend on shapes and on no input's values. FP16 counts only to 2048."""
    derived: set[ir.Node] = set()
    for node in itertools.filterfalse(_is_layer, nodes):
        sources = [v.producer() for v in node.inputs if v is not None and v.const_value is None]
        if node.op_type in ("Shape", "Size") or (sources and derived.issuperset(sources)):
            derived.add(node)
    return {node for node in derived if node.op_type not in MOVERS | {"ConstantOfShape"}} | {
        node for node in derived if any(other in derived for other in node.successors())
    }
