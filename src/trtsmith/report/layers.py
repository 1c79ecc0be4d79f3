"""The error along a graph, as a few dozen bars that bear the names of the model's own layers."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_FEWEST_BARS, _MOST_BARS = 16, 48
_DECADES = 5  # The most that the scale spans, down from the largest error.


class NodeError(NamedTuple):
    node: str
    layer: str  # Its dotted path in the model, or "" if that is not known.
    error: float


class Bar(NamedTuple):
    name: str
    worst: NodeError
    percent: float  # Its length.
    grows_most: bool


class Plot(NamedTuple):
    bars: list[Bar]
    ticks: list[str]  # Evenly spaced, from a bar's start to its greatest length.


def layer_plot(nodes: Sequence[NodeError]) -> Plot | None:
    """Give each run of nodes its largest error, on a logarithmic scale. None if all are exact."""
    nodes = [node for node in nodes if math.isfinite(node.error)]
    if not any(node.error for node in nodes):
        return None
    groups = _groups(nodes)
    worst = [max(members, key=lambda node: node.error) for _, members in groups]
    logs = [math.log10(node.error) for node in worst if node.error]
    high = math.ceil(max(logs))
    low = max(math.ceil(min(logs)) - 1, high - _DECADES)
    errors = [node.error for node in worst]
    growth = [
        now - before
        for now, before in zip(errors, itertools.accumulate([0.0, *errors], max), strict=False)
    ]
    bars = [
        Bar(
            name,
            node,
            100 * (math.log10(max(node.error, 10.0**low)) - low) / (high - low),
            index == growth.index(max(growth)),
        )
        for index, ((name, _), node) in enumerate(zip(groups, worst, strict=True))
    ]
    return Plot(bars, [f"1e{power}" for power in range(low, high + 1)])


def _groups(nodes: Sequence[NodeError]) -> list[tuple[str, list[NodeError]]]:
    """Group by the outermost layers of which there are enough, and join neighbours if too many."""
    paths, latest = [], next((node.layer for node in nodes if node.layer), "")
    for node in nodes:  # A node of no layer, such as a residual sum, goes with the one before it.
        latest = node.layer or latest
        paths.append(latest.split(".") if latest else [node.node])
    for depth in range(1, max(map(len, paths)) + 1):
        names = (".".join(path[:depth]) for path in paths)
        runs = itertools.groupby(zip(names, nodes, strict=True), lambda pair: pair[0])
        groups = [(name, [node for _, node in pairs]) for name, pairs in runs]
        if len(groups) >= _FEWEST_BARS:
            break
    step = math.ceil(len(groups) / _MOST_BARS)
    joined = (groups[start : start + step] for start in range(0, len(groups), step))
    return [
        (
            " to ".join(dict.fromkeys([part[0][0], part[-1][0]])),
            [node for _, members in part for node in members],
        )
        for part in joined
    ]


def layers_of(weights: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Find each node's layer, in its name or else in the names of the weights that it reads."""
    by_name = {node: _scope(node) for node in weights}
    by_weight = {node: _owner(names) for node, names in weights.items()}
    pairs = ((f".{by_weight[node]}", f".{scope}") for node, scope in by_name.items() if scope)
    if len({whole.removesuffix(end) for whole, end in pairs if whole.endswith(end)}) > 1:
        by_name = {}  # The exporter has kept only the end of each path, such as `conv`.
    layers = {node: by_name.get(node) or by_weight[node] for node in weights}
    paths = [layer.split(".") for layer in layers.values() if layer]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    wrappers = max(len(list(shared)) - 1, 0)  # Such as `module` in `module.model.0`.
    return {node: layer.split(".", wrappers)[-1] for node, layer in layers.items()}


def _scope(node: str) -> str:
    """Read a name such as `/body/body.0/conv/Conv`, in which an index repeats its list's name."""
    scopes = itertools.pairwise(["", *node.strip("/").split("/")[:-1]])
    return ".".join(scope.removeprefix(f"{before}.") for before, scope in scopes)


def _owner(weights: Sequence[str]) -> str:
    matches = (re.fullmatch(r"(.+)\.(weight|bias|[wb]_\d+)", name) for name in weights)
    return next((match[1] for match in matches if match), "")
