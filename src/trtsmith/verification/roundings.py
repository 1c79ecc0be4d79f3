"""What a few seeded roundings do to the source's own results."""

import functools
import threading
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.errors import TrtsmithError
from trtsmith.formats.options.precisions import RESOLUTIONS
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.cases import Call
from trtsmith.verification.limits import ROUNDINGS

_EXACT = 256  # Multiples of one over this, such as masks, sizes and exponents, round to themselves.


def rounded_runs(graph: ir.Model) -> Callable[[Call], list[Arrays]]:
    """Return what answers a call a few times, with its floats and the graph's moved by a step.

    It gives nothing where the graph cannot run so. Nothing is prepared until it is first called.
    """
    lock = threading.Lock()

    @functools.cache
    def runner(seed: int) -> OnnxRunner:
        model, chance = graph.clone(), np.random.default_rng(seed)
        for value in (each for inner in model.graphs() for each in inner.initializers.values()):
            if value.const_value is not None and value.dtype == ir.DataType.FLOAT:
                moved = _moved(value.const_value.numpy(), chance)
                value.const_value = ir.tensor(moved, name=value.name)
        return OnnxRunner(model, literal=True)

    def run(call: Call, seed: int) -> Arrays:
        chance = np.random.default_rng([seed, 1])
        with lock:
            return runner(seed)({name: _moved(a, chance) for name, a in call.inputs.items()})

    def runs(call: Call) -> list[Arrays]:
        try:
            return [run(call, seed) for seed in range(ROUNDINGS)]
        except TrtsmithError:
            return []

    return runs


def _moved(array: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    if array.dtype != np.float32:
        return array
    with np.errstate(all="ignore"):
        moved = array * (1 + RESOLUTIONS["fp16"] * chance.standard_normal(array.shape, np.float32))
        return np.where(array * _EXACT == np.round(array * _EXACT), array, moved)
