"""Times equivalent forms of an engine's slowest layers, each as a small engine of its own."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import onnx_ir as ir

from trtsmith.core.cache import CacheEntry
from trtsmith.core.progress import advance
from trtsmith.core.timing import undisturbed
from trtsmith.formats.records import Trial
from trtsmith.graph.names import MARK
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.miscompiles.workbench import Workbench
from trtsmith.passes.rewrites import AS_IT_IS, apply_rewrites, rewrites
from trtsmith.runtime.runner import Runner

log = logging.getLogger(__name__)

_LEAST_GAIN = 0.05
_LEAST_SHARE = 0.01  # Of the engine's time, what layers of one kind must be able to gain.
_MOST_KINDS, _MOST_NEIGHBOURS = 24, 8
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

Timer = Callable[[Runner, Part], Sequence[float]]


@dataclass(frozen=True)
class _Kind:
    """Layers that are alike in all but their weights, so that one is timed for all."""

    key: str
    nodes: list[ir.Node]
    forms: list[str]
    room: float  # Seconds above their rooflines.


def fastest_forms(
    whole: Part,
    usual: Mapping[str, str],
    room: Mapping[str, float],
    total: float,
    bench: Workbench,
    machine: str,
    timer: Timer,
) -> tuple[dict[str, str], list[Trial]]:
    """Return the best form of each node that was timed, and what was found.

    `whole` is the graph before any rewrite, at one shape. By node, `usual` is the form that it has
    untimed, and `room` the seconds above its layer's roofline, of a `total`. Times are cached for
    this `machine`: its GPU and TensorRT.
    """
    kinds = [kind for kind in _kinds(whole, room) if kind.room >= _LEAST_SHARE * total]
    kinds = sorted(kinds, key=lambda kind: -kind.room)[:_MOST_KINDS]
    entries = [CacheEntry("forms", machine, kind.key, kind.forms) for kind in kinds]
    times = [msgspec.json.decode(entry.read() or b"{}", type=dict[str, float]) for entry in entries]
    fresh = [index for index, known in enumerate(times) if not known]
    measured = _measure(whole, [kinds[index] for index in fresh], bench, timer)
    for index, found in zip(fresh, measured, strict=True):
        times[index] = found
        if found.keys() == {*kinds[index].forms}:
            entries[index].write(msgspec.json.encode(found))
    forms, trials = dict[str, str](), list[Trial]()
    for kind, found in zip(kinds, times, strict=True):
        best = _best(found, given := usual.get(str(kind.nodes[0].name), AS_IT_IS))
        if best is not None and best != given:
            forms |= {str(node.name): best for node in kind.nodes}
        trials += _trials(kind, found, best)
    return forms, trials


def _kinds(whole: Part, room: Mapping[str, float]) -> list[_Kind]:
    forms: dict[str, list[str]] = {}
    for rewrite in (each for each in rewrites().values() if each.by_layer):
        for name in rewrite(whole.graph).nodes:
            forms.setdefault(name, [AS_IT_IS]).append(rewrite.name)
    alike: dict[str, list[ir.Node]] = {}
    for node in (node for node in whole.graph.graph if node.name in forms):
        alike.setdefault(f"{_description(node, whole)} {forms[str(node.name)]}", []).append(node)
    return [
        _Kind(
            key,
            nodes,
            forms[str(nodes[0].name)],
            sum(room.get(str(node.name).partition(MARK)[0], 0) for node in nodes),
        )
        for key, nodes in alike.items()
    ]


def _description(node: ir.Node, whole: Part) -> str:
    """Spell all that decides a node's speed: its settings, and its tensors' types and shapes."""
    shapes = whole.profile | whole.joints
    tensors = [
        (str(value.dtype), str(shapes.get(str(value.name), value.shape)))
        for value in (*node.inputs, *node.outputs)
        if value
    ]
    settings = sorted((each.name, str(each.value)) for each in node.attributes.values())
    return f"{node.op_type} {settings} {tensors}"


def _measure(
    whole: Part, kinds: Sequence[_Kind], bench: Workbench, timer: Timer
) -> list[dict[str, float]]:
    """Build and time them side by side. What the deadline cuts off is left out."""
    nodes = list(whole.graph.graph)
    sections = whole.sections([_neighbourhood(nodes, kind.nodes[0]) for kind in kinds])
    found: list[dict[str, float]] = [{} for _ in kinds]
    jobs = [
        (index, form, part)
        for index, kind in enumerate(kinds)
        for part in [s for s in sections if _ends_with(s, kind.nodes[0])][:1]
        for form in kind.forms
    ]

    def measure(job: tuple[int, str, Part]) -> None:
        index, form, part = job
        graph, changed = apply_rewrites(part.graph, {}, {str(kinds[index].nodes[0].name): form})

        def seconds(runner: Runner) -> float:
            runner(part.inputs)  # RTX compiles now, while others may be timed.
            return undisturbed(timer(runner, part.with_graph(graph)))

        if (changed or form == AS_IT_IS) and (
            taken := bench.attempt(part.with_graph(graph), seconds)
        ):
            found[index][form] = taken
        advance(log, sum(map(len, found)), len(jobs))

    log.info("Timing %d rewrites of %d kinds of layer", len(jobs), len(kinds))
    with contextlib.suppress(TimeoutError):
        bench.each(measure, jobs)
    return found


def _neighbourhood(nodes: list[ir.Node], last: ir.Node) -> range:
    """Return the node and those since the last layer, as a rule may join them."""
    end = start = nodes.index(last)
    while start > max(end - _MOST_NEIGHBOURS, 0) and nodes[start - 1].op_type not in _LAYERS:
        start -= 1
    return range(start, end + 1)


def _ends_with(part: Part, node: ir.Node) -> bool:
    return any(value.name == node.outputs[0].name for value in part.graph.graph.outputs)


def _best(times: Mapping[str, float], usual: str) -> str | None:
    """Leave the usual form only for one that clearly beats it. None if nothing was compared.

    A usual rule may gain in the whole engine what a small one does not show.
    """
    if not times.keys() >= {AS_IT_IS, usual} or len(times) < 2:
        return None
    best = min(times, key=times.__getitem__)
    return best if times[best] < (1 - _LEAST_GAIN) * times[usual] else usual


def _trials(kind: _Kind, times: Mapping[str, float], best: str | None) -> Iterator[Trial]:
    others = f" and {len(kind.nodes) - 1} like it" if len(kind.nodes) > 1 else ""
    for form in kind.forms[1:]:
        option = f"{form} for {kind.nodes[0].name!r}{others}"
        if best is None or form not in times:
            yield Trial(option, False, "not timed: it does not build, or the time was spent")
        else:
            words = f"{times[AS_IT_IS] / times[form]:.2f} times as fast as the layer as it is"
            yield Trial(option, form == best, words, times[form] * 1e3)
