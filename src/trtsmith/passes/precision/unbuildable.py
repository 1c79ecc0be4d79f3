"""Finds what to widen when TensorRT's builder fails on a graph's types."""

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from trtsmith.passes.precision.budget import WHOLE_RESULT, Budget
from trtsmith.passes.precision.search import needed_items

_REACHES = (1, 4)  # In edges of the graph, from a wide node.


def buildable_nearby(
    narrow: Sequence[ir.Node],
    wide: Collection[ir.Node],
    builds: Callable[[list[str]], bool],
    budget: Budget,
) -> list[str] | None:
    """Name a few `narrow` nodes, early ones by preference, with which wide the graph `builds`.

    Return None if it fails even with all. The nodes beside the casts are suspected first.
    """
    verdicts: dict[frozenset[str], bool] = {}

    def trial(names: list[str]) -> bool:
        if (key := frozenset(names)) not in verdicts:
            with budget.trial(WHOLE_RESULT):
                verdicts[key] = builds(names)
        return verdicts[key]

    def within(reach: int) -> list[str]:
        near = set(wide)
        for _ in range(reach):
            near |= {other for node in near for other in (*node.predecessors(), *node.successors())}
        return [str(node.name) for node in narrow if node in near]

    if trial([]):  # The failure does not repeat itself.
        return []
    if not trial(every := [str(node.name) for node in narrow]):
        return None
    enough = next((names for names in map(within, _REACHES) if trial(names)), every)
    return needed_items(enough, trial, budget.allows)
