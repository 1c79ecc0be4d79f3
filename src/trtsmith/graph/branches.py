"""Which branches of an If a range of shapes can take, found with nothing run."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.core.shapes import Profile, Range, Shapes
from trtsmith.graph import formulas
from trtsmith.graph.describe import bodies, every_node
from trtsmith.graph.formulas import Finding, Formula, Term
from trtsmith.graph.size_rules import Unknown
from trtsmith.graph.sizes import Sizes

_EFFORT = 1 << 20  # Shared between all searches in a graph.


class _Branch(NamedTuple):
    node: ir.Node
    outcome: bool
    reached: Term  # Also by way of the branches that it lies in.


class _Branches:
    """Those of every If whose condition follows from sizes alone."""

    def __init__(self, model: ir.Model) -> None:
        self._sizes = Sizes(model)
        self.all = list(self._within(model.graph, 1.0))
        self._effort = _EFFORT // max(len({branch.reached for branch in self.all}), 1)
        self._found: dict[tuple, Finding] = {}

    def _within(self, graph: ir.Graph, reached: Term) -> Iterator[_Branch]:
        for node in graph:
            if (condition := self._condition(node)) is None:
                for body in bodies(node):
                    yield from self._within(body, reached)
                continue
            for outcome, name in ((True, "then_branch"), (False, "else_branch")):
                taken = condition if outcome else formulas.negation(condition)
                yield (branch := _Branch(node, outcome, formulas.multiply(reached, taken)))
                yield from self._within(node.attributes[name].value, branch.reached)

    def _condition(self, node: ir.Node) -> Term | None:
        try:
            return self._sizes.numbers(node.inputs[0]).flat[0] if node.op_type == "If" else None
        except Unknown:
            return None

    def search(self, branch: _Branch, profile: Profile, aligned: bool = False) -> Finding:
        """Search all sizes or, if `aligned`, those in the steps that the range suggests."""
        axes = self._sizes.axes.items()
        ranges = {axis: _sizes_of(profile[name][i], aligned) for (name, i), axis in axes}
        if (key := (branch.reached, *ranges.values())) not in self._found:
            self._found[key] = formulas.search(branch.reached, ranges, self._effort)
        return self._found[key]

    def shapes(self, profile: Profile, sizes: dict[Formula, int]) -> Shapes:
        """Complete the sizes. An axis follows its like in another input, or else is smallest."""
        given = {place: sizes[axis] for place, axis in self._sizes.axes.items() if axis in sizes}
        alike = {(index, profile[name][index]): size for (name, index), size in given.items()}

        def size(name: str, index: int, axis: Range) -> int:
            if (formula := self._sizes.axes.get((name, index))) is None:
                return axis.min
            return sizes.setdefault(formula, alike.get((index, axis), axis.min))

        sizes = dict(sizes)
        return {
            name: tuple(size(name, index, axis) for index, axis in enumerate(axes))
            for name, axes in profile.items()
        }


def _sizes_of(axis: Range, aligned: bool) -> range:
    return range(axis.min, axis.max + 1, max(math.gcd(*axis), 1) if aligned else 1)


def has_branches(model: ir.Model) -> bool:
    return any(node.op_type == "If" for node in every_node(model))


def settled_conditions(model: ir.Model, profiles: Sequence[Profile]) -> dict[ir.Node, bool]:
    """Return the outcome of each If in a tidy model that provably has one over the whole range."""
    if not profiles or not has_branches(model):
        return {}
    branches = _Branches(model)
    return {
        branch.node: not branch.outcome
        for branch in branches.all
        if all(branches.search(branch, profile).impossible for profile in profiles)
    }


def branch_shapes(model: ir.Model, profiles: Sequence[Profile]) -> list[Shapes]:
    """Return small input shapes that together take each branch on a size in a tidy model.

    Many networks take only multiples of some size, so each branch also gets such a shape.
    """
    if not has_branches(model):
        return []
    branches, found = _Branches(model), list[Shapes]()
    for branch in branches.all:
        for profile in profiles:
            for aligned in (False, True):
                sizes = branches.search(branch, profile, aligned).sizes
                if sizes is not None and (shapes := branches.shapes(profile, sizes)) not in found:
                    found.append(shapes)
    return found
