"""Outputs whose size depends on the data, and which a plan gives padded to a bound.

The sizes are further outputs, whose names say what they are. So a plan or a graph is read rightly
with or without a manifest.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trtsmith.core.tensors import Shape, TensorSpec
from trtsmith.errors import ExecutionError

_SIZE = re.compile(r"(.*)/true_size_of_axis_(\d{1,2})", re.DOTALL)
_NEED = re.compile(r"(.*)/must_not_exceed_(\d{1,18})", re.DOTALL)
CANDIDATES = "candidates"  # In place of a node's name, for the boxes that are to be suppressed.


class TooCrowded(ExecutionError):
    """A frame has more candidates than a plan with no loop can suppress."""


@dataclass(frozen=True)
class PaddedAxis:
    output: str
    axis: int
    size: str  # The plan's output that holds the axis's true size.


def size_name(output: str, axis: int) -> str:
    return f"{output}/true_size_of_axis_{axis}"


def need_name(node: str, bound: int) -> str:
    """Name the output that holds the size which a node needed. Above the bound, all is void."""
    return f"{node}/must_not_exceed_{bound}"


def spells_a_count(plan: bytes) -> bool:
    """Tell whether the name of such an output stands in a plan, which need not be loadable here."""
    return b"/must_not_exceed_" in plan or b"/true_size_of_axis_" in plan


class Padding:
    """What the names of a plan's outputs say. It is false if they say nothing."""

    def __init__(self, outputs: Sequence[TensorSpec]) -> None:
        self._outputs, names = outputs, {spec.name for spec in outputs}
        self.axes = tuple(
            PaddedAxis(found[1], int(found[2]), spec.name)
            for spec in outputs
            if (found := _SIZE.fullmatch(spec.name)) and found[1] in names
        )
        needs = filter(None, (_NEED.fullmatch(spec.name) for spec in outputs))
        self._bounds = {found[0]: (found[1], int(found[2])) for found in needs}
        self.counts = {*self._bounds, *(each.size for each in self.axes)}

    def __bool__(self) -> bool:
        return bool(self.counts)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The model's own, with their padded axes dynamic."""
        padded = {(each.output, each.axis) for each in self.axes}
        return tuple(
            replace(
                s, shape=tuple(None if (s.name, i) in padded else n for i, n in enumerate(s.shape))
            )
            for s in self._outputs
            if s.name not in self.counts
        )

    def check(self, counts: Mapping[str, Any]) -> None:
        for name, (node, bound) in self._bounds.items():
            if (needed := counts[name].item()) > bound and node == CANDIDATES:
                raise TooCrowded(
                    f"A frame has more than {bound} candidate boxes, or a long chain of overlaps "
                    "among them. Build again with a larger --max-candidates or --min-score. "
                    "Without --max-candidates, any frame can be decoded."
                )
            if needed > bound:
                raise ExecutionError(
                    f"For these inputs, node {node!r} gives {needed} or more entries, and the "
                    f"engine has room for {bound}. Build it again with a larger --bound."
                )

    def true_shape(self, output: str, padded: Shape, counts: Mapping[str, Any]) -> Shape:
        sizes = {each.axis: counts[each.size].item() for each in self.axes if each.output == output}
        if not all(0 <= size <= padded[axis] for axis, size in sizes.items()):
            raise ExecutionError(
                f"Output {output!r} has the shape {padded}, which cannot hold its true sizes "
                f"{sizes}. Check the engine with `trtsmith verify`."
            )
        return tuple(sizes.get(axis, size) for axis, size in enumerate(padded))

    def removed(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Give the NumPy results of one call their true shapes."""
        if not self:
            return arrays
        self.check(arrays)
        own = {name: array for name, array in arrays.items() if name not in self.counts}
        for name in {each.output for each in self.axes}:
            shape = self.true_shape(name, own[name].shape, arrays)
            own[name] = own[name][tuple(map(slice, shape))].copy()
        return own
