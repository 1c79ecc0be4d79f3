"""How much larger than its operator a lowered form is, at the range's maximum."""

import functools
import math
from collections.abc import Container, Sequence

import onnx_ir as ir

from trtsmith.core.shapes import Profile, Shape, Shapes, corner, exact_profile
from trtsmith.core.units import size_in_words
from trtsmith.errors import BuildError
from trtsmith.graph.names import MARK
from trtsmith.graph.tidy import tidy

MOST_BYTES = 2 << 30  # Of a tensor that is far larger than any of the operator's own.
_NOTABLE_BYTES = 16 << 20
_FAR = 8


class LargestShapes:
    """Gives the shapes of a model's values at the range's maximum. Nothing is run."""

    def __init__(self, model: ir.Model, profiles: Sequence[Profile]) -> None:
        self._model, self._profiles = model, profiles

    def __call__(self, value: ir.Value) -> Shape | None:
        if value.shape is not None and value.shape.is_static():
            return tuple(value.shape.numpy())
        return self.by_name.get(str(value.name))

    @functools.cached_property
    def by_name(self) -> Shapes:
        found: Shapes = {}
        for profile in self._profiles:
            fixed = tidy(self._model, [exact_profile(corner(profile, "max"))])
            for node in fixed.graph.all_nodes():
                for value in filter(None, (*node.inputs, *node.outputs)):
                    if value.shape is not None and value.shape.is_static():
                        shape, name = tuple(value.shape.numpy()), str(value.name)
                        found[name] = tuple(map(max, shape, found.get(name, shape)))
        return found


def cost_notes(before: ir.Model, after: ir.Model, profiles: Sequence[Profile]) -> dict[str, str]:
    """Say by how much each far larger form exceeds its node, the largest first. Refuse too much."""
    kept, largest = {node.name for node in after.graph.all_nodes()}, LargestShapes(after, profiles)
    gone = {str(node.name): node for node in before.graph.all_nodes() if node.name not in kept}
    peaks = dict.fromkeys(gone, 0)
    for node in after.graph.all_nodes():
        if (owner := owner_of(str(node.name), gone)) in gone:
            peaks[owner] = max(peaks[owner], _largest_tensor(node, largest))
    notes = {}
    for name, peak in sorted(peaks.items(), key=lambda item: -item[1]):
        own = _largest_tensor(gone[name], largest)
        # Attention's scores are no cost of its form: TensorRT fuses those steps again.
        if peak < max(_FAR * own, _NOTABLE_BYTES) or gone[name].op_type.endswith("Attention"):
            continue
        times = f", which is {peak // own} times the operator's largest" if own else ""
        notes[name] = (
            f"At the range's maximum, the lowering of {name!r} works on a tensor of "
            f"{size_in_words(peak)} in FP32{times}, and takes time to match."
        )
        if peak > MOST_BYTES:
            raise BuildError(
                f"TensorRT lacks {gone[name].op_type}, and writing it in other operators costs too "
                f"much. {notes[name]} The limit is {MOST_BYTES >> 30} GiB. Lower the range's "
                "maximum, or give the model less at a time."
            )
    return notes


def owner_of(name: str, owners: Container[str | None]) -> str:
    """Name the one of `owners` that an added node serves."""
    while MARK in name and name not in owners:
        name = name.rpartition(MARK)[0]
    return name


def _largest_tensor(node: ir.Node, largest: LargestShapes) -> int:
    shapes = (largest(value) for value in (*node.inputs, *node.outputs) if value is not None)
    return max((4 * math.prod(shape) for shape in shapes if shape is not None), default=0)
