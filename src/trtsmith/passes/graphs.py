"""From a recipe to the graph that TensorRT is given."""

import collections
import threading
from dataclasses import replace

import onnx_ir as ir

from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Types
from trtsmith.graph.passes import Context
from trtsmith.passes.lowerings.applying import lower
from trtsmith.passes.precision.cast import Converted
from trtsmith.passes.precision.typing import Typing, at_opset_for
from trtsmith.passes.rewrites import apply_rewrites
from trtsmith.passes.workarounds import apply_workarounds
from trtsmith.passes.workarounds.sums import sum_in_fp32, with_every_product

_KEPT = 4  # Each graph holds its own copy of the weights that rewrites changed.


def lowered(repaired: ir.Model, recipe: Recipe) -> ir.Model:
    """Repeat a build's lowerings. It needs no TensorRT."""
    for nodes in recipe.lowered:
        repaired = lower(repaired, Context(nodes, recipe.profiles, recipe.bounds)).model
    return repaired


class Graphs:
    """The graphs that recipes make of one `lowered` graph. They share what they can."""

    def __init__(self, graph: ir.Model) -> None:
        self._graph, self._lock = graph, threading.RLock()
        self._floats: dict[str, tuple[ir.Model, Converted]] = {}  # Of the last precision.
        self._typed: dict[str, ir.Model] = {}  # The last, too.
        self._final = collections.deque[tuple[set[str], ir.Model, Recipe]](maxlen=_KEPT)

    def in_floats(self, precision: str) -> tuple[ir.Model, Converted]:
        """Return the graph that this precision starts from, and its weights converted so far."""
        with self._lock:
            if precision not in self._floats:
                self._floats = {precision: (at_opset_for(precision, self._graph), {})}
            return self._floats[precision]

    def typed(self, types: Types) -> ir.Model:
        with self._lock:
            if (key := types.key) not in self._typed:
                graph, converted = self.in_floats(types.precision)
                self._typed = {key: Typing(types=types, converted=converted)(graph).model}
            return self._typed[key]

    def final(self, recipe: Recipe) -> tuple[ir.Model, Recipe]:
        """Return TensorRT's graph, and the recipe with just the nodes that its passes changed."""
        with self._lock:
            known = (each[1:] for each in self._final if recipe.graph_key in each[0])
            graph, applied = next(known, None) or self._edited(recipe)
        return graph, replace(recipe, rewrites=applied.rewrites, workarounds=applied.workarounds)

    def _edited(self, recipe: Recipe) -> tuple[ir.Model, Recipe]:
        graph, rewrites = self.typed(recipe.types), dict[str, list[str]]()
        has_sums = any(each.way == sum_in_fp32.name for each in recipe.workarounds)
        if places := (with_every_product(recipe) if has_sums else recipe).rewrites:
            graph, rewrites = apply_rewrites(graph, places)
        graph, workarounds = apply_workarounds(graph, recipe.workarounds)
        applied = replace(recipe, rewrites=rewrites, workarounds=workarounds)
        self._final.append(({recipe.graph_key, applied.graph_key}, graph, applied))
        return graph, applied
