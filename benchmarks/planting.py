"""Plants a seeded fault in an FP16 graph, or rounds it another way. Nothing here uses trtsmith."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

LEAST_OPSET = 11  # That of Range.
_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_MOVED = 1 / 12  # Moving this share of the weights by one step doubles the rounding's variance.

Size = tuple[int, int]  # An axis of the first input, and its length.


@dataclass(frozen=True)
class Planted:
    words: str
    batch: int | None = None  # That at which it shows, if only one does.


class Site:
    """A layer that is picked by chance, and the means to spoil what it gives."""

    def __init__(self, model: ir.Model, chance: np.random.Generator, sizes: Sequence[Size]) -> None:
        self.graph, self.chance, self.sizes = model.graph, chance, sizes
        batched = [node for node in _layers(model) if not node.outputs[0].shape.is_static()]
        self.node = self._last = self.pick(batched)
        self.value = self.node.outputs[0]
        self.channels = 1 if "Conv" in self.node.op_type else -1
        self._uses = list(self.value.uses())

    def pick(self, items: Sequence[Any]) -> Any:
        return items[self.chance.integers(len(items))]

    def strength(self, least: float, most: float) -> float:
        return float(np.exp(self.chance.uniform(np.log(least), np.log(most))))

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self._constant(each) for each in inputs]
        node = ir.node(operator, values, attributes)
        node.name = node.outputs[0].name = f"planted_{len(self.graph)}"
        self.graph.insert_after(self._last, node)
        self._last = node
        return node.outputs[0]

    def _constant(self, number: Any) -> ir.Value:
        dtype = np.float16 if isinstance(number, float) else np.int64
        return self.add("Constant", value=ir.tensor(np.array(number, dtype)))

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        return self.add("Gather", self.add("Shape", value), axis)

    def at(self, axis: int, place: Any) -> ir.Value:
        """Return a mask of one place along an axis."""
        places = self.add("Range", 0, self.length(self.value, axis), 1)
        shape = [1] * len(self.value.shape)
        shape[axis] = -1
        return self.add("Equal", self.add("Reshape", places, shape), place)

    def scale(self, mask: ir.Value, factor: float) -> None:
        self.replace(self.add("Where", mask, self.add("Mul", self.value, factor), self.value))

    def replace(self, wrong: ir.Value) -> None:
        for user, index in self._uses:
            user.replace_input_with(index, wrong)


def _layers(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in model.graph
        if node.op_type in _LAYERS
        and node.inputs[1].const_value is not None
        and node.outputs[0].dtype == ir.DataType.FLOAT16
        and node.outputs[0].shape is not None
        and node.outputs[0].uses()
    ]


def _weight(site: Site) -> Planted:
    stored = site.node.inputs[1]
    weights, times = stored.const_value.numpy().copy(), site.strength(1, 100)
    weights.flat[site.chance.integers(weights.size)] = -times * np.abs(weights).max()
    stored.const_value = ir.tensor(weights, name=stored.name)
    return Planted(f"one weight becomes {-times:.1f} times the largest")


def _channel(site: Site) -> Planted:
    count = site.length(site.value, site.channels)
    which = site.add("Mod", int(site.chance.integers(1 << 16)), count)
    site.scale(site.at(site.channels, which), factor := site.pick([0.0, -1.0, 4.0, 16.0]))
    return Planted(f"one channel is scaled by {factor:g}")


def _border(site: Site) -> Planted:
    axis = site.pick(range(2, len(site.value.shape))) if site.channels == 1 else -2
    last = site.add("Sub", site.length(site.value, axis), 1)
    site.scale(site.at(axis, site.pick([0, last])), factor := site.pick([0.0, -1.0, 4.0]))
    return Planted(f"one edge of axis {axis} is scaled by {factor:g}")


def _sample(site: Site) -> Planted:
    batch = max((length for axis, length in site.sizes if axis == 0), default=1)
    place, factor = int(site.chance.integers(batch)), 1 - site.strength(0.05, 1)
    site.scale(site.at(0, place), factor)
    return Planted(f"sample {place} is scaled by {factor:.2f}", batch)


def _size(site: Site) -> Planted:
    (axis, length), factor = site.pick(site.sizes), 1 - site.strength(0.05, 1)
    site.scale(site.add("Equal", site.length(site.graph.inputs[0], axis), length), factor)
    words = f"where axis {axis} is {length}, all is scaled by {factor:.2f}"
    return Planted(words, None if axis else length)


def _overflow(site: Site) -> Planted:
    gain = 2.0 ** int(site.chance.integers(11, 16))
    large = site.add("Mul", site.value, gain)
    if saturates := site.pick([True, False]):
        large = site.add("Clip", large, -65504.0, 65504.0)
    site.replace(site.add("Div", large, gain))
    return Planted(f"values beyond {65504 / gain:.0f} {'saturate' if saturates else 'overflow'}")


FAULTS: dict[str, Callable[[Site], Planted]] = {
    "weight": _weight,
    "channel": _channel,
    "border": _border,
    "sample": _sample,
    "size": _size,
    "overflow": _overflow,
}


def round_otherwise(model: ir.Model, chance: np.random.Generator) -> Planted:
    for stored in {node.inputs[1]: None for node in _layers(model)}:
        weights = stored.const_value.numpy()
        beside = np.nextafter(weights, chance.choice(np.float16([-np.inf, np.inf]), weights.shape))
        moved = np.where(chance.random(weights.shape) < _MOVED, beside, weights)
        stored.const_value = ir.tensor(moved, name=stored.name)
    return Planted("some weights round the other way")
