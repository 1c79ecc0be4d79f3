"""The narrowest graph that passes: start narrow, measure, and widen only what is needed."""

import fnmatch
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtsmith.errors import BuildError, InputError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.precisions import CALIBRATED, QUANTISED
from trtsmith.graph.tidy import inferred_shapes
from trtsmith.passes.precision import quantise
from trtsmith.passes.precision.account import diagnose, operations
from trtsmith.passes.precision.attention import nan_guards, with_buildable_guards
from trtsmith.passes.precision.budget import NOTHING, WHOLE_RESULT, Allowance, Budget
from trtsmith.passes.precision.calibration import Calibration
from trtsmith.passes.precision.cast import Converted, narrow, narrowable
from trtsmith.passes.precision.emulation import Emulation
from trtsmith.passes.precision.guards import guarded
from trtsmith.passes.precision.recipe import Recipe
from trtsmith.passes.precision.search import needed_items
from trtsmith.passes.precision.unbuildable import buildable_nearby
from trtsmith.runtime.onnxruntime.probe import tensor_peaks, tensor_shapes
from trtsmith.runtime.tensorrt.messages import ParseError
from trtsmith.verification.cases import Case
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)

_MARGIN = 0.9  # A search leaves this, as a GPU rounds in other places than the emulation.
_STRETCHES, _MOST_MEASURED = 6, 48
_RESERVE = 0.35  # Of the budget that is left, what a round keeps for later ones.
_PATIENCE = 12  # Trials that may go by with next to no gain.
_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
WIDE, UNQUANTISED = "wide", "unquantised"  # The two parts of a recipe that a search adds to.


@dataclass(frozen=True)
class KeptNode:
    node: str
    operator: str
    precision: str
    reason: str


@dataclass(frozen=True)
class Mix:
    """How a graph's arithmetic is divided. Shares are of the operations at the optimal shape."""

    narrow_share: float  # In the precision that was asked for.
    kept_wide: tuple[KeptNode, ...]
    evaluations: int
    calibrator: str | None


@dataclass(frozen=True)
class Progress:
    """How far a search has come. One that resumes from here ends as it would have ended."""

    recipe: Recipe
    calibrator: str | None
    harm: dict[str, tuple[float, str]]
    spent: int
    exhausted: bool


class PrecisionSearch:
    """One precision for one model. `recipe` changes as the search goes on."""

    def __init__(
        self,
        model: ir.Model,
        precision: str,
        reference: Reference,
        spec: ExportSpec,
        calibration: Calibration | None,
        runnable: bool,
        wide: Mapping[str, str],
    ) -> None:
        """A model that is not `runnable` here cannot be emulated, so only its engine judges it.

        The `wide` nodes stay so, for the reasons given.
        """
        self.recipe = Recipe(precision, dict(wide), fp16_io=spec.fp16_io)
        self._model, self._emulates = self.recipe.prepare(model), runnable and precision != "fp32"
        self._calibration, self.calibrator = calibration, spec.calibrator
        self._nodes = {str(node.name): node for node in self._model.graph.all_nodes()}
        self._costs, self._harm = dict[str, int](), dict[str, tuple[float, str]]()
        self._units, self._layers = list[str](), list[str]()  # What can be narrow; quantised.
        self._converted: Converted = {}
        self._pinned = dict.fromkeys(self._match(spec.keep_wide), "pinned by the user")
        self._nan_guards, self.notes = nan_guards(self._model), list[str]()
        first = reference.shortened(reference.cases[0], 1)
        if precision != "fp32":
            shapes = (
                tensor_shapes(self._model, first.inputs)
                if runnable or precision in QUANTISED
                else inferred_shapes(self._model, first.shapes)
            )
            self._costs = {name: operations(node, shapes) for name, node in self._nodes.items()}
            self._units = [str(node.name) for node in narrowable(self._model, self.recipe.dtype)]
            self.keep_wide(guarded(self._model, self.recipe.dtype) | self._pinned)
        if precision in QUANTISED:
            self._layers = [str(node.name) for node in quantise.layers(self._model)]
            if not self._layers:
                raise InputError(
                    f"The model has no convolution or matrix product with FP32 weights to put in "
                    f"{precision}. Use --precision fp16."
                )
        self._start = self.recipe
        self.budget = Budget(Allowance(spec.search_trials, spec.search_seconds))
        by_value = sum(self._costs.values()) / max(first.size, 1)
        self._emulation = Emulation(reference, spec.allowed_error, by_value, self.budget)

    @property
    def progress(self) -> Progress:
        budget = self.budget
        return Progress(self.recipe, self.calibrator, self._harm, budget.spent, budget.exhausted)

    def resume(self, progress: Progress) -> None:
        self.recipe, self.calibrator = progress.recipe, progress.calibrator
        self._harm = progress.harm
        self.budget.spent, self.budget.exhausted = progress.spent, progress.exhausted

    def _match(self, pins: Sequence[str]) -> list[str]:
        matched = []
        for pin in pins:
            names = [
                name
                for name, node in self._nodes.items()
                if pin in (name, node.op_type) or fnmatch.fnmatchcase(name, pin)
            ]
            if not names:
                raise InputError(
                    f"--keep-wide {pin!r} matches no node. Give a node's name, a pattern such as "
                    "'/head/*', or an operator such as Softmax."
                )
            matched += names
        return matched

    def _with(self, part: str, reasons: Mapping[str, str]) -> Recipe:
        return replace(self.recipe, **{part: getattr(self.recipe, part) | dict(reasons)})

    def keep_wide(self, reasons: Mapping[str, str]) -> None:
        self.recipe = self._with(WIDE, {n: reasons[n] for n in self._units if n in reasons})

    def settled(self, recipe: Recipe | None = None) -> Recipe:
        """Return the recipe as it is built and stored: without a mix that is known to fail."""
        recipe = recipe or self.recipe
        wide = with_buildable_guards(recipe.wide, self._nan_guards, self._pinned)
        return replace(recipe, wide=wide)

    def graph(self, recipe: Recipe | None = None) -> ir.Model:
        return self.settled(recipe).apply(self._model, self._converted)

    def narrowest_graph(self) -> ir.Model:
        """Return the graph as it was before any search."""
        return self.graph(replace(self._start, ranges=self.recipe.ranges))

    @property
    def has_widened(self) -> bool:
        return (self.recipe.wide, self.recipe.unquantised) != (self._start.wide, {})

    def _narrow(self, recipe: Recipe | None = None) -> list[str]:
        return [name for name in self._units if name not in (recipe or self.recipe).wide]

    def _quantised(self, recipe: Recipe | None = None) -> list[str]:
        floating = (recipe or self.recipe).unquantised | (recipe or self.recipe).wide
        return [name for name in self._layers if name not in floating]

    def _share(self, names: Collection[str]) -> float:
        total = sum(self._costs.values())
        return sum(self._costs[name] for name in names) / total if total else 1.0

    def narrow_share(self, recipe: Recipe | None = None) -> float:
        if self.recipe.precision == "fp32":
            return 0.0
        own = (n for n, node in self._nodes.items() if node.outputs[0].dtype == self.recipe.dtype)
        recipe = self.settled(recipe)
        return self._share(
            self._quantised(recipe) if self._layers else {*self._narrow(recipe), *own}
        )

    def fit(self, aim: float = 1.0) -> None:
        """Widen until no figure of the emulation is above this share of its limit."""
        if not self._emulates:
            return
        log.info("Fitting %s", self.recipe.precision)
        if not self._layers:
            self._fit(WIDE, aim, self._float_order)
            return
        unquantised = self.recipe.unquantised
        self.recipe = self._with(UNQUANTISED, dict.fromkeys(self._layers, ""))
        self._fit(WIDE, aim / 3, self._float_order)
        self.recipe = replace(self.recipe, unquantised=unquantised)
        if self.recipe.precision in CALIBRATED and not self.recipe.ranges:
            self._choose_ranges()
        self._fit(UNQUANTISED, aim, self._layer_order)

    def _fit(self, part: str, aim: float, rank: Callable[..., dict[str, str]]) -> None:
        """Search on the cases that miss most, and go on only while others still miss."""
        while (found := self._emulation.check(self.graph()))._excess > aim:
            cases = self._emulation.worst(found, aim)

            def passes(recipe: Recipe, cases: Sequence[Case] = cases) -> bool:
                return self._emulation.check(self.graph(recipe), cases)._excess <= _MARGIN * aim

            reserve = self.budget.left.times(_RESERVE)
            reasons = rank(cases, passes, reserve)
            if not (needed := self._needed(part, list(reasons), passes, reserve)):
                return
            self.recipe = self._with(part, {name: reasons[name] for name in needed})

    def _needed(
        self, part: str, order: list[str], passes: Callable[[Recipe], bool], reserve: Allowance
    ) -> list[str]:
        """Find the part of `order` that must be given up. Widening all of it is taken to pass."""
        best, idle = (self._share(order), len(order)), 0

        def trial(names: list[str]) -> bool:
            nonlocal best, idle
            recipe, idle = self._with(part, dict.fromkeys(names, "")), idle + 1
            if not names or not passes(recipe):  # Widening nothing is known to miss.
                return False
            self.budget.found(self.narrow_share(recipe), recipe.precision)
            if self._share(names) < best[0] - 0.005 or len(names) < 0.9 * best[1]:
                best, idle = (self._share(names), len(names)), 0
            return True

        def goes_on() -> bool:
            return (idle < _PATIENCE or best[1] <= _PATIENCE) and self.budget.allows(reserve)

        return needed_items(order, trial, goes_on)

    def _float_order(
        self, cases: Sequence[Case], passes: Callable[[Recipe], bool], reserve: Allowance
    ) -> dict[str, str]:
        """Rank the narrow nodes, those most worth widening first, each with its reason.

        First come those whose own values show trouble. If they are not enough, each stretch of the
        graph is run narrow by itself, and ranked by the error that it causes for what it costs.
        """
        names, dtype = self._narrow(), self.recipe.dtype
        peaks = tensor_peaks(self._model, cases[0].inputs) if names and self.budget.allows() else {}
        found = diagnose([self._nodes[name] for name in self._cheap_first(names)], peaks, dtype)
        if found and self.budget.allows() and passes(self._with(WIDE, found)):
            return found
        harms, rest = dict[str, float](), [name for name in names if name not in found]
        for group in self._stretches(rest):
            if self.budget.allows(reserve.times(2)):
                others = set(self._units).difference(group)
                alone = narrow(self._model, dtype, others, converted=self._converted)
                harm = self._harm_of(alone, cases)
                harms |= dict.fromkeys(group, harm**2 / (self._share(group) + 0.01))
        ranked = sorted(self._cheap_first(rest), key=lambda name: -harms.get(name, 0))
        rounding = f"rounding: in {dtype.name.lower()} the output misses the tolerance"
        return found | dict.fromkeys(ranked, rounding)

    def _cheap_first(self, names: Sequence[str]) -> list[str]:
        return sorted(
            names, key=lambda n: self._costs[n] if self._nodes[n].op_type in _HEAVY else 0
        )

    def _stretches(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Cut the graph into stretches, and yield the light and the heavy nodes of each."""
        size = max(1, math.ceil(len(names) / _STRETCHES))
        for heavy in (False, True):
            for start in range(0, len(names), size):
                stretch = names[start : start + size]
                if group := [n for n in stretch if (self._nodes[n].op_type in _HEAVY) == heavy]:
                    yield group

    def _harm_of(self, graph: ir.Model, cases: Sequence[Case]) -> float:
        """Return the graph's worst figure, in the units of the tolerance. The error breaks ties."""
        found = self._emulation.check(graph, cases)
        return min(1e6, found._excess * found.tolerance + 0.1 * found.error)

    def _quantising(self, layers: Collection[str], ranges: Mapping[str, float]) -> ir.Model:
        """Quantise these layers alone. The rest stays FP32, which runs more quickly."""
        others = set(self._layers).difference(layers)
        return quantise.quantise(self._model, self.recipe.precision, ranges, others)

    def _layer_order(self, cases: Sequence[Case], _: object, reserve: Allowance) -> dict[str, str]:
        """Rank the quantised layers, the most harmful first, each with its reason.

        Each is measured on its own or, where the budget is too small, with some neighbours.
        """
        names = self._quantised()
        fresh = [name for name in names if name not in self._harm]
        most = _MOST_MEASURED if len(fresh) <= _MOST_MEASURED else _MOST_MEASURED // 2
        granted = self.budget.grant(min(most, len(fresh)), reserve.times(2))
        size = max(1, math.ceil(len(fresh) / max(1, granted)))
        company = f"with {size - 1} neighbours" if size > 1 else "alone"
        for start in range(0, len(fresh), size):
            group, harm, reason = fresh[start : start + size], 0.0, "the search ended before it"
            if self.budget.allows(reserve):
                harm = self._harm_of(self._quantising(group, self.recipe.ranges), cases)
                reason = f"sensitive: quantized {company}, it causes an error of about {harm:.2g}"
            self._harm |= dict.fromkeys(group, (harm, reason))
        return {n: self._harm[n][1] for n in sorted(names, key=lambda n: -self._harm[n][0])}

    def _choose_ranges(self) -> None:
        """Take the ranges of the method that was named, or else of the one that does best."""
        assert self._calibration is not None
        ranges, layers = self._calibration.ranges, self._quantised()
        self.calibrator = self.calibrator or min(
            ranges, key=lambda method: self._harm_of(self._quantising(layers, ranges[method]), ())
        )
        self.recipe = replace(self.recipe, ranges=ranges[self.calibrator])

    def refit(self, missed: Verification) -> bool:
        """Learn from a finished result that missed, and widen more. False if that shows no way."""
        if not self._emulates:
            return False
        before, aim, worst = self.recipe, 1.0, self._emulation.learn(missed)
        if missed.engine_executed:  # Aim as much lower as the engine is worse than the emulation.
            aim = min(1.0, self._emulation.check(self.graph(), worst)._excess / missed._excess)
        if aim > 0.1:
            self.fit(aim)
        return self.recipe != before

    def fit_by(self, passes: Callable[[ir.Model], bool]) -> None:
        """Widen until a costlier judge, such as the engine, agrees, or nothing is left."""
        reason = "the result missed without this, and the emulation did not show why"

        def trial(recipe: Recipe) -> bool:
            with self.budget.trial(WHOLE_RESULT):
                try:
                    return passes(self.graph(recipe))
                except BuildError as failure:  # The search steps round a mix that does not build.
                    if isinstance(failure, ParseError) or not self._narrow(recipe):
                        raise
                    return False

        layers = sorted(self._quantised(), key=lambda name: -self._harm.get(name, (0,))[0])
        for part, order in ((UNQUANTISED, layers), (WIDE, self._cheap_first(self._narrow()))):
            if order and trial(self._with(part, dict.fromkeys(order, reason))):
                self.recipe = self._with(
                    part, dict.fromkeys(self._needed(part, order, trial, NOTHING), reason)
                )
                return
            self.recipe = self._with(part, dict.fromkeys(order, reason))

    def finish(
        self, make: Callable[[ir.Model], object], builds: Callable[[ir.Model], bool] | None
    ) -> None:
        """Make a result of the graph. If the builder fails on its types, find some that build."""
        try:
            make(self.graph())
        except BuildError as failure:
            if not builds or isinstance(failure, ParseError) or not self._narrow():
                raise
            with self.budget.paused():
                self._widen_to_build(builds, failure)
            make(self.graph())

    def _widen_to_build(self, builds: Callable[[ir.Model], bool], failure: BuildError) -> None:
        precision, share = self.recipe.precision, self.narrow_share()
        said, reason = str(failure).splitlines()[0], "TensorRT's builder failed without this"
        log.info("The build failed, so other types are tried")

        def widened(names: Sequence[str]) -> Recipe:
            return self._with(WIDE, dict.fromkeys(names, reason))

        apart = Budget(self.budget.whole)
        needed = buildable_nearby(
            [self._nodes[name] for name in self._cheap_first(self._narrow())],
            [self._nodes[name] for name in self._units if name in self.recipe.wide],
            lambda names: builds(self.graph(widened(names))),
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
        self.recipe = widened(needed)
        more = "1 more node is" if len(needed) == 1 else f"{len(needed)} more nodes are"
        self.notes.append(f"{more} kept in FP32, as the first choice of types failed. {said}")

    def mix(self) -> Mix:
        kept = {name: ("fp16", reason) for name, reason in self.recipe.unquantised.items()}
        kept |= {name: ("fp32", reason) for name, reason in self.settled().wide.items()}
        return Mix(
            narrow_share=self.narrow_share(),
            kept_wide=tuple(
                KeptNode(name, node.op_type, *kept[name])
                for name, node in self._nodes.items()
                if name in kept
            ),
            evaluations=self.budget.evaluations,
            calibrator=self.calibrator if self.recipe.ranges else None,
        )
