"""Calls of a model, each with the source's answer."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtsmith.core.arrays import Arrays, is_float
from trtsmith.core.shapes import Shapes

BatchAxes = Mapping[str, int | None]  # By output, the axis of its samples, if it has one.
SampleKey = tuple["int | Call", int]
SAMPLES, ORDERS, SEQUENCE = "samples", "axes in another order", "in a sequence"
CLOSE_CALLS, MASKED = "least sure", "other masks"
# The labels of cases that repeat a shape, and count towards no metric.
EXTRAS = CLOSE_CALLS, MASKED


@dataclass(frozen=True, eq=False)
class Call:
    """What the source took and gave, or the part of that which belongs to one sample."""

    inputs: Arrays
    outputs: Arrays
    samples: tuple[int, ...] = ()  # The number of the sample in each row, at whatever size.

    def row(self, index: int, axes: BatchAxes) -> "Call":
        """Return one sample, as views. Every input must carry the batch."""
        rows = slice(index, index + 1)
        outputs = {name: rows_of(array, axes[name], rows) for name, array in self.outputs.items()}
        inputs = {name: array[rows] for name, array in self.inputs.items()}
        return Call(inputs, outputs, self.samples[rows])

    def keys(self, rows: int) -> list[SampleKey]:
        """Identify each of an output's rows. One sample may hold several, as a fixed batch does."""
        if len(self.samples) > 1 or rows == len(
            self.samples
        ):  # A last batch is filled with repeats.
            return [(self.samples[row % len(self.samples)], 0) for row in range(rows)]
        return [(self.samples[0] if self.samples else self, row) for row in range(rows)]

    @functools.cached_property
    def loudness(self) -> np.ndarray:
        """The spread of each row of the first float input, if there is one."""
        floats = (a for a in self.inputs.values() if is_float(a.dtype) and a.ndim and a.size)
        rows = (
            row.flat[:: 1 + row.size // 4099] for row in next(floats, np.zeros((0, 1)))[:, None]
        )
        with np.errstate(all="ignore"):
            return np.nan_to_num(np.array([row.astype(np.float64).std() for row in rows]), posinf=0)


@dataclass(frozen=True, eq=False)
class Case:
    """One call to check. A large batch holds its samples apart, and is joined when it runs."""

    label: str
    parts: Sequence[Call]
    for_engines: bool = False  # It would cost the CPU much, and show little of a graph.
    # The calls that lead to it. A result gets the state that it gave in those, not the source's.
    before: Sequence[Call] = ()
    feeds: Mapping[str, str] = field(default_factory=dict)  # By input, the output that it takes.

    @property
    def inputs(self) -> Arrays:
        first, *rest = self.parts
        if not rest:
            return first.inputs
        return {name: np.concatenate([p.inputs[name] for p in self.parts]) for name in first.inputs}

    @property
    def shapes(self) -> Shapes:
        count, arrays = len(self.parts), self.parts[0].inputs.items()
        return {name: a.shape if count == 1 else (count, *a.shape[1:]) for name, a in arrays}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def expected_shape(self, name: str, axis: int | None) -> tuple[int, ...]:
        shape = list(self.parts[0].outputs[name].shape)
        if axis is not None and len(self.parts) > 1:
            shape[axis] = len(self.parts)
        return tuple(shape)

    def split(self, output: np.ndarray, axis: int | None) -> list[np.ndarray]:
        """Cut a result into the pieces that belong to the parts."""
        return [output] if len(self.parts) == 1 else np.split(output, len(self.parts), axis or 0)


def rows_of(array: np.ndarray, axis: int | None, rows: slice | np.ndarray) -> np.ndarray:
    return array[(*[slice(None)] * (axis or 0), rows)]


def by_sample(array: np.ndarray, axis: int | None) -> np.ndarray:
    """Return a view with the samples along axis 0. With no `axis`, the whole is one sample."""
    return array[None] if axis is None else np.moveaxis(array, axis, 0)


def first_of_each_shape(cases: Iterable[Case]) -> list[Case]:
    firsts: dict[tuple, Case] = {}
    for case in cases:
        firsts.setdefault(tuple(case.shapes.values()), case)
    return list(firsts.values())
