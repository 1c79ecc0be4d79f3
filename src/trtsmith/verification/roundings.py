"""What a few seeded roundings do to the source's own results."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.errors import TrtsmithError
from trtsmith.formats.options.precisions import RESOLUTIONS
from trtsmith.graph.describe import MOVERS, values_of_data
from trtsmith.graph.fan_in import fan_in
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.cases import Call

_EXACT = 256  # Multiples of one over this, such as masks, sizes and exponents, round to themselves.
_MOVED = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Tensor cores round a 16-bit sum after every 16 terms, each time by 0.42 of a step on average. The
# running sum has half the variance of the whole. So 2 * 16 / 0.42**2 terms add one step of error.
_TERMS_OF_A_STEP = 180


def rounded_runs(make_graph: Callable[[], ir.Model]) -> Callable[[Call, int], Arrays | None]:
    """Return what answers a call with its floats and the graph's moved by a step, for a seed.

    It gives nothing where there is no graph that can run so. None is made until it is first called.
    """
    lock = threading.Lock()

    @functools.cache
    def graph() -> ir.Model | None:
        with contextlib.suppress(TrtsmithError):
            return make_graph()
        return None

    @functools.cache
    def runner(graph: ir.Model, seed: int) -> OnnxRunner:
        model, chance = graph.clone(), np.random.default_rng(seed)
        for value in _weights(model):
            if value.const_value is not None and value.dtype in _MOVED:
                moved = _moved(value.const_value.numpy(), chance, _steps(value))
                value.const_value = ir.tensor(moved, name=value.name)
        return OnnxRunner(model, literal=True)

    def run(call: Call, seed: int) -> Arrays | None:
        chance = np.random.default_rng([seed, 1])
        with lock, contextlib.suppress(TrtsmithError):
            if (model := graph()) is not None:
                return runner(model, seed)({n: _moved(a, chance) for n, a in call.inputs.items()})
        return None

    return run


def _weights(model: ir.Model) -> Iterator[ir.Value]:
    """Yield what is stored, but not what only gives sizes, positions and indices."""
    data = values_of_data(model)
    of_sizes = {node for node in model.graph if data.isdisjoint(node.outputs)}

    def is_of_geometry(node: ir.Node, place: int) -> bool:
        scales = node.op_type in ("Resize", "Upsample") and place > 0
        return scales or (node in of_sizes and node.op_type not in MOVERS)

    for graph in model.graphs():
        for value in graph.initializers.values():
            if not all(is_of_geometry(*use) for use in value.uses()):
                yield value


def _steps(weights: ir.Value) -> float:
    """Return by how many steps to move them, so that they stand for a 16-bit sum's error too."""
    terms = max(fan_in(node, place) for node, place in weights.uses())
    return math.sqrt(1 + terms / _TERMS_OF_A_STEP)


def _moved(array: np.ndarray, chance: np.random.Generator, steps: float = 1) -> np.ndarray:
    if array.dtype not in (np.float32, np.float16):
        return array
    with np.errstate(all="ignore"):
        noise = steps * RESOLUTIONS["fp16"] * chance.standard_normal(array.shape, np.float32)
        moved = (array * (1 + noise)).astype(array.dtype)
        return np.where(array * _EXACT == np.round(array * _EXACT), array, moved)
