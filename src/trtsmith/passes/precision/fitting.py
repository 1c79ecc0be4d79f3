"""The narrowest graph that passes: start narrow, measure, and widen only what is needed."""

import fnmatch
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtsmith.errors import BuildError, InputError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.precisions import CALIBRATED
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Types
from trtsmith.passes.graphs import Graphs
from trtsmith.passes.precision import quantise
from trtsmith.passes.precision.account import diagnose
from trtsmith.passes.precision.arithmetic import Arithmetic, Mix
from trtsmith.passes.precision.attention import nan_guards, with_buildable_guards
from trtsmith.passes.precision.budget import NOTHING, Allowance, Budget
from trtsmith.passes.precision.calibration import Calibration
from trtsmith.passes.precision.cast import narrow
from trtsmith.passes.precision.emulation import Emulation
from trtsmith.passes.precision.guards import guarded
from trtsmith.passes.precision.search import Questions, answered, narrowing_down
from trtsmith.passes.precision.unbuildable import buildable_nearby
from trtsmith.runtime.onnxruntime.probe import tensor_peaks
from trtsmith.verification.cases import Case
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)

_MARGIN = 0.9  # A search leaves this, as a GPU rounds in other places than the emulation.
_STRETCHES, _MOST_MEASURED = 6, 48
_RESERVE = 0.35  # Of the budget that is left, what a round keeps for later ones.
_PATIENCE = 12  # Trials that may go by with next to no gain.
WIDE, UNQUANTISED = "wide", "unquantised"  # The two fields of the types that a search adds to.


@dataclass(frozen=True)
class Progress:
    """How far a search has come. One that resumes from here ends as it would have ended."""

    types: Types
    calibrator: str | None
    harm: dict[str, tuple[float, str]]
    spent: int
    exhausted: bool


class PrecisionSearch:
    """One precision for one model. `types` changes as the search goes on."""

    def __init__(
        self,
        graphs: Graphs,
        precision: str,
        reference: Reference,
        spec: ExportSpec,
        calibration: Calibration | None,
        runnable: bool,
        wide: Mapping[str, str],
        unquantised: Mapping[str, str],
    ) -> None:
        """A model that is not `runnable` here cannot be emulated, so only its engine judges it.

        The `wide` and the `unquantised` nodes stay so, for the reasons given.
        """
        self.types = Types(precision, dict(wide), dict(unquantised), fp16_io=spec.fp16_io)
        self._graphs = graphs
        self._model, self._converted = graphs.in_floats(precision)
        self._emulates = runnable and precision != "fp32"
        self._calibration, self.calibrator = calibration, spec.calibrator
        self._harm: dict[str, tuple[float, str]] = {}
        self._pinned = dict.fromkeys(_matching(spec.keep_wide, self._model), "pinned by the user")
        self._nan_guards, self.notes = nan_guards(self._model), list[str]()
        self._work = work = Arithmetic(self._model, precision, reference, runnable)
        if precision != "fp32":
            reasons = guarded(self._model, work.dtype) | self._pinned
            self.types = self._with(WIDE, {n: reasons[n] for n in work.units if n in reasons})
        self._start = self.types
        self.budget = Budget(Allowance(spec.search_trials, spec.search_seconds))
        self._emulation = Emulation(reference, spec.allowed_error, work.by_input_value, self.budget)

    @property
    def progress(self) -> Progress:
        budget = self.budget
        return Progress(self.types, self.calibrator, self._harm, budget.spent, budget.exhausted)

    def resume(self, progress: Progress) -> None:
        self.types, self.calibrator = progress.types, progress.calibrator
        self._harm = progress.harm
        self.budget.spent, self.budget.exhausted = progress.spent, progress.exhausted

    def _with(self, part: str, reasons: Mapping[str, str]) -> Types:
        return replace(self.types, **{part: getattr(self.types, part) | dict(reasons)})

    def settled(self, types: Types | None = None) -> Types:
        """Return the types as they are built and stored: without a mix that is known to fail."""
        types = types or self.types
        wide = with_buildable_guards(types.wide, self._nan_guards, self._pinned)
        return replace(types, wide=wide)

    def graph(self, types: Types | None = None) -> ir.Model:
        return self._graphs.typed(self.settled(types))

    def narrowest_graph(self) -> ir.Model:
        """Return the graph as it was before any search."""
        return self.graph(replace(self._start, ranges=self.types.ranges))

    @property
    def has_widened(self) -> bool:
        now, start = self.types, self._start
        return (now.wide, now.unquantised) != (start.wide, start.unquantised)

    def narrow_share(self, types: Types | None = None) -> float:
        return self._work.narrow_share(self.settled(types))

    def fit(self, aim: float = 1.0) -> None:
        """Widen until no figure of the emulation is above this share of its limit."""
        if not self._emulates:
            return
        log.info("Fitting %s", self.types.precision)
        if not self._work.layers:
            self._fit(WIDE, aim, self._float_order)
            return
        unquantised = self.types.unquantised
        self.types = self._with(UNQUANTISED, dict.fromkeys(self._work.layers, ""))
        self._fit(WIDE, aim / 3, self._float_order)
        self.types = replace(self.types, unquantised=unquantised)
        if self.types.precision in CALIBRATED and not self.types.ranges:
            self._choose_ranges()
        self._fit(UNQUANTISED, aim, self._layer_order)

    def _fit(self, part: str, aim: float, rank: Callable[..., dict[str, str]]) -> None:
        """Search on the cases that miss most, and go on only while others still miss."""
        while (found := self._emulation.check(self.graph()))._excess > aim:
            if aim == 1 and self._emulation.is_excused(self.graph(), found):
                return
            cases = self._emulation.worst(found, aim)

            def passes(types: Types, cases: Sequence[Case] = cases) -> bool:
                return self._emulation.check(self.graph(types), cases)._excess <= _MARGIN * aim

            reserve = self.budget.left.times(_RESERVE)
            reasons = rank(cases, passes, reserve)
            if not (needed := answered(self._needed(part, list(reasons), reserve), passes)):
                return
            self.types = self._with(part, {name: reasons[name] for name in needed})

    def _needed(
        self, part: str, order: list[str], reserve: Allowance
    ) -> Questions[Types, list[str]]:
        """Find the part of `order` that must be given up. Widening all of it is taken to pass."""
        least_share, fewest, idle = self._work.share(order), len(order), 0

        def goes_on() -> bool:
            return (idle < _PATIENCE or fewest <= _PATIENCE) and self.budget.allows(reserve)

        questions = narrowing_down(order, goes_on)
        try:
            names = next(questions)
            while True:
                types, idle = self._with(part, dict.fromkeys(names, "")), idle + 1
                passed = bool(names) and (yield self.settled(types))  # Nothing is known to miss.
                if passed:
                    self.budget.found(self.narrow_share(types), types.precision)
                    share = self._work.share(names)
                    if share < least_share - 0.005 or len(names) < 0.9 * fewest:
                        least_share, fewest, idle = share, len(names), 0
                names = questions.send(passed)
        except StopIteration as end:
            return end.value

    def _float_order(
        self, cases: Sequence[Case], passes: Callable[[Types], bool], reserve: Allowance
    ) -> dict[str, str]:
        """Rank the narrow nodes, those most worth widening first, each with its reason.

        First come those whose own values show trouble. If they are not enough, each stretch of the
        graph is run narrow by itself, and ranked by the error that it causes for what it costs.
        """
        names, dtype = self._work.narrow(self.types), self._work.dtype
        peaks = tensor_peaks(self._model, cases[0].inputs) if names and self.budget.allows() else {}
        found = diagnose(
            [self._work.nodes[name] for name in self._work.cheap_first(names)], peaks, dtype
        )
        if found and self.budget.allows() and passes(self._with(WIDE, found)):
            return found
        harms, rest = dict[str, float](), [name for name in names if name not in found]
        for group in self._stretches(rest):
            if self.budget.allows(reserve.times(2)):
                others = set(self._work.units).difference(group)
                alone = narrow(self._model, dtype, others, converted=self._converted)
                harm = self._harm_of(alone, cases)
                harms |= dict.fromkeys(group, harm**2 / (self._work.share(group) + 0.01))
        ranked = sorted(self._work.cheap_first(rest), key=lambda name: -harms.get(name, 0))
        rounding = f"rounding: in {dtype.name.lower()} the output misses the tolerance"
        return found | dict.fromkeys(ranked, rounding)

    def _stretches(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Cut the graph into stretches, and yield the light and the heavy nodes of each."""
        size = max(1, math.ceil(len(names) / _STRETCHES))
        for heavy in (False, True):
            for start in range(0, len(names), size):
                stretch = names[start : start + size]
                if group := [n for n in stretch if self._work.is_heavy(n) == heavy]:
                    yield group

    def _harm_of(self, graph: ir.Model, cases: Sequence[Case]) -> float:
        """Return the graph's worst figure, in the units of the tolerance. The error breaks ties."""
        found = self._emulation.check(graph, cases)
        return min(1e6, found._excess * found.tolerance + 0.1 * found.error)

    def _quantising(self, layers: Collection[str], ranges: Mapping[str, float]) -> ir.Model:
        """Quantise these layers alone. The rest stays FP32, which runs more quickly."""
        others = set(self._work.layers).difference(layers)
        return quantise.quantise(self._model, self.types.precision, ranges, others)

    def _layer_order(self, cases: Sequence[Case], _: object, reserve: Allowance) -> dict[str, str]:
        """Rank the quantised layers, the most harmful first, each with its reason.

        Each is measured on its own or, where the budget is too small, with some neighbours.
        """
        names = self._work.quantised(self.types)
        fresh = [name for name in names if name not in self._harm]
        most = _MOST_MEASURED if len(fresh) <= _MOST_MEASURED else _MOST_MEASURED // 2
        granted = self.budget.grant(min(most, len(fresh)), reserve.times(2))
        size = max(1, math.ceil(len(fresh) / max(1, granted)))
        company = f"with {size - 1} neighbours" if size > 1 else "alone"
        for start in range(0, len(fresh), size):
            group, harm, reason = fresh[start : start + size], 0.0, "the search ended before it"
            if self.budget.allows(reserve):
                harm = self._harm_of(self._quantising(group, self.types.ranges), cases)
                reason = f"sensitive: quantized {company}, it causes an error of about {harm:.2g}"
            self._harm |= dict.fromkeys(group, (harm, reason))
        return {n: self._harm[n][1] for n in sorted(names, key=lambda n: -self._harm[n][0])}

    def _choose_ranges(self) -> None:
        """Take the ranges of the method that was named, or else of the one that does best."""
        assert self._calibration is not None
        ranges, layers = self._calibration.ranges, self._work.quantised(self.types)
        self.calibrator = self.calibrator or min(
            ranges, key=lambda method: self._harm_of(self._quantising(layers, ranges[method]), ())
        )
        self.types = replace(self.types, ranges=ranges[self.calibrator])

    def refit(self, missed: Verification) -> bool:
        """Learn from a finished result that missed, and widen more. False if that shows no way."""
        if not self._emulates:
            return False
        before, aim, worst = self.types, 1.0, self._emulation.learn(missed)
        if missed.engine_executed:  # Aim as much lower as the engine is worse than the emulation.
            aim = min(1.0, self._emulation.check(self.graph(), worst)._excess / missed._excess)
        if aim > 0.1:
            self.fit(aim)
        return self.types != before

    def by_whole_results(self) -> Questions[Types, None]:
        """Widen until a costlier judge, such as the engine, agrees, or nothing is left."""
        reason = "the result missed without this, and the emulation did not show why"
        layers = sorted(
            self._work.quantised(self.types), key=lambda name: -self._harm.get(name, (0,))[0]
        )
        for part, order in (
            (UNQUANTISED, layers),
            (WIDE, self._work.cheap_first(self._work.narrow(self.types))),
        ):
            widest = self._with(part, dict.fromkeys(order, reason))
            if order and (yield self.settled(widest)):
                needed = yield from self._needed(part, order, NOTHING)
                self.types = self._with(part, dict.fromkeys(needed, reason))
                return
            self.types = widest

    def adopt(self, types: Types) -> None:
        """Keep wide what another has widened."""
        settled = self.settled().wide
        self.types = self._with(WIDE, {n: why for n, why in types.wide.items() if n not in settled})

    def can_widen(self, types: Types) -> bool:
        return bool(self._work.narrow(types))

    def widen_to_build(self, builds: Callable[[Types], bool], failure: BuildError) -> None:
        """The builder has failed on these types. Find some that it takes."""
        precision, share = self.types.precision, self.narrow_share()
        said, reason = str(failure).splitlines()[0], "TensorRT's builder failed without this"
        log.info("The build failed, so other types are tried")

        def widened(names: Sequence[str]) -> Types:
            return self._with(WIDE, dict.fromkeys(names, reason))

        apart = Budget(self.budget.whole)
        needed = buildable_nearby(
            [
                self._work.nodes[name]
                for name in self._work.cheap_first(self._work.narrow(self.types))
            ],
            [self._work.nodes[name] for name in self._work.units if name in self.types.wide],
            lambda names: builds(self.settled(widened(names))),
            apart,
        )
        self.budget.exhausted |= apart.exhausted
        self.budget.cut_short |= apart.cut_short
        if needed is None:
            raise BuildError(f"{failure}\nIt also fails with every node in FP32.") from failure
        if not needed:
            raise failure
        if not self.narrow_share(widened(needed)):
            raise BuildError(
                f"{said}\nThe likely cause is the types that trtsmith chose ({share:.1%} of the "
                f"arithmetic in {precision}), as the graph builds with every node in FP32. No mix "
                "that builds was found. Use --precision fp32, pin the nodes at fault with "
                "--keep-wide, or raise --search-trials and --search-seconds. --debug shows "
                "TensorRT's log."
            ) from failure
        self.types = widened(needed)
        more = "1 more node is" if len(needed) == 1 else f"{len(needed)} more nodes are"
        self.notes.append(f"{more} kept in FP32, as the first choice of types failed. {said}")

    def mix(self, recipe: Recipe) -> Mix:
        calibrator = self.calibrator if self.types.ranges else None
        return self._work.mix(recipe, self.budget.evaluations, calibrator)


def _matching(pins: Sequence[str], model: ir.Model) -> list[str]:
    matched = []
    for pin in pins:
        names = [
            str(node.name)
            for node in model.graph.all_nodes()
            if pin in (node.name, node.op_type) or fnmatch.fnmatchcase(str(node.name), pin)
        ]
        if not names:
            raise InputError(
                f"--keep-wide {pin!r} matches no node. Give a node's name, a pattern such as "
                "'/head/*', or an operator such as Softmax."
            )
        matched += names
    return matched
