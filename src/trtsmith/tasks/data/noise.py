"""Seeded random inputs that suit each input's type and use."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays, is_float
from trtsmith.core.shapes import Shapes
from trtsmith.core.state import start_of
from trtsmith.core.tensors import Shape, TensorSpec, is_mask
from trtsmith.graph.describe import MOVERS, constant
from trtsmith.graph.masks import is_used_as_mask

SEED = 0


class Noise:
    def __init__(
        self,
        specs: Sequence[TensorSpec],
        model: ir.Model | None = None,
        like: Sequence[Arrays] = (),
    ) -> None:
        """With no `model` to show what integers index, they are 0 or 1.

        Of the samples that it is `like`, it takes only the sign, and the size as a power of two.
        """
        self._scales = {s.name: _scale([sample[s.name] for sample in like]) for s in specs if like}
        self._specs, self._blind = specs, model is None
        self._start = start_of(specs)  # Noise may be no state that the model can reach.
        self._random = np.random.default_rng(SEED)
        inputs = model.graph.inputs if model else ()
        used = {value.name for value in inputs if is_used_as_mask(value)}
        self._masks = used | {spec.name for spec in specs if _may_be_mask(spec)}
        self._table_sizes = {value.name: _table_size(value) for value in inputs}

    def draw(self, shapes: Shapes, positive: bool = False) -> Arrays:
        """Floats are standard normal, or between 0.1 and 1 for models that need `positive` ones."""
        return {
            spec.name: np.asarray(self._draw(spec, shapes[spec.name], positive)).astype(spec.dtype)
            for spec in self._specs
        }

    def _draw(self, spec: TensorSpec, shape: Shape, positive: bool) -> np.ndarray:
        dtype, random = np.dtype(spec.dtype), self._random
        if spec.name in self._start:
            return self._start[spec.name]
        masks = spec.name in self._masks and not self._table_sizes.get(spec.name)
        if (masks or dtype.kind == "b") and len(shape) == 2:  # Padded rows of several lengths.
            return np.arange(shape[1]) <= random.integers(0, max(shape[1], 1), (shape[0], 1))
        if is_float(dtype):
            scale, is_signed = self._scales.get(spec.name, (1.0, True))
            if positive or not is_signed:
                return scale * (0.1 + 0.9 * random.random(shape, np.float32))
            return scale * random.standard_normal(shape, np.float32)
        if dtype.kind == "b" or masks:
            return random.integers(0, 2, shape)
        limits = np.iinfo(dtype)
        if size := self._table_sizes.get(spec.name):
            return random.integers(0, min(size, limits.max), shape)
        if dtype == np.uint8 and len(shape) == 4 and shape[3] <= 4 and all(shape):
            return self._frames(shape)
        if dtype.itemsize == 1:
            return random.integers(limits.min, limits.max + 1, shape)
        if spec.name in self._scales:  # Half of the size stays within what the samples reach.
            most = int(self._scales[spec.name][0]) // 2
            return random.integers(min(most, 1), most + 1, shape)
        return random.integers(0, 2, shape) if self._blind else random.integers(1, 10, shape)

    def _frames(self, shape: Shape) -> np.ndarray:
        """Draw patches of several sizes, as fine noise turns grey when it is shrunk."""
        frames = self._random.integers(0, 16, shape, np.uint8)
        for cells, levels in ((4, 129), (13, 65), (47, 49)):
            patches = self._random.integers(0, levels, (shape[0], cells, cells, shape[3]), np.uint8)
            rows, columns = (np.arange(size) * cells // size for size in shape[1:3])
            frames += patches.take(rows, 1).take(columns, 2)
        return frames


def _may_be_mask(spec: TensorSpec) -> bool:
    """A graph may only count a mask's ones. Any other number, or only zeros, would break it."""
    return spec.dtype in ("int32", "int64") and is_mask(spec.name)


def _scale(arrays: Sequence[np.ndarray]) -> tuple[float, bool]:
    """Return what to multiply noise by, and whether it may be negative."""
    some = np.concatenate([a.flat[:: 1 + a.size // 4099].astype(np.float64) for a in arrays])
    some = some[np.isfinite(some)]
    if not some.any():
        return 1.0, True
    is_signed = bool(some.min() < 0)
    size = np.sqrt(np.mean(some**2)) if is_signed else np.percentile(some[some > 0], 99)
    return float(2 ** np.round(np.log2(size))), is_signed


def _table_size(start: ir.Value) -> int | None:
    """The length of the shortest table that the input indexes, as token ids do."""
    sizes, pending, seen = [], [start], {start}
    while pending:
        for node, index in pending.pop().uses():
            table = node.inputs[0]
            if node.op_type in ("Gather", "GatherElements") and index == 1:
                axis = node.attributes.get_int("axis", 0)
                if table is not None and table.shape and isinstance(table.shape[axis], int):
                    sizes.append(int(table.shape[axis]))  # type: ignore[arg-type]
            elif _passes_indices(node, index):
                pending += [value for value in node.outputs if value not in seen]
                seen.update(node.outputs)
    return min(sizes, default=None)


def _passes_indices(node: ir.Node, index: int) -> bool:
    """Exporters wrap negative indices round with a Where, or with its like in sums and products."""
    if node.op_type in ("Add", "Mul"):
        return constant(node.inputs[1 - index]) is None
    return (
        index > 0 if node.op_type == "Where" else index == 0 and node.op_type in {"Cast", *MOVERS}
    )
