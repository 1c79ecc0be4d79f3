"""The narrowest graph that meets a tolerance: start narrow, measure, widen only what is needed."""

import dataclasses
import fnmatch
import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtsmith.core.progress import DETAIL
from trtsmith.errors import InputError
from trtsmith.graph.tidy import inferred_shapes
from trtsmith.onnx_runtime.probe import tensor_shapes
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.precision import quantise
from trtsmith.precision.account import diagnose, operations
from trtsmith.precision.calibration import Calibration
from trtsmith.precision.cast import narrowable
from trtsmith.precision.guards import guarded
from trtsmith.precision.recipe import Recipe
from trtsmith.precision.search import needed_items
from trtsmith.spec.precisions import CALIBRATED, QUANTISED
from trtsmith.verification.reference import Case, Reference
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)

EMULATED_TRIALS, REAL_TRIALS = 200, 16
_MOST_MEASURED = 48
_AIM = 0.9  # A search leaves this margin, as a GPU rounds in other places than the emulation.
_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"}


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


class PrecisionSearch:
    """One precision for one model. `recipe` changes as the search goes on."""

    def __init__(
        self,
        model: ir.Model,
        start: Recipe,
        reference: Reference,
        pins: Sequence[str] = (),
        calibration: Calibration | None = None,
        calibrator: str | None = None,
        runnable: bool = True,
    ) -> None:
        """A model that is not `runnable` here cannot be emulated, so only its engine judges it."""
        self._runnable = runnable
        self.recipe, precision = start, start.precision
        self._model, self._reference = self.recipe.prepare(model), reference
        self._calibration, self._calibrator = calibration, calibrator
        self._evaluations = 0
        self._harm: dict[str, tuple[float, str]] = {}
        self._nodes = {str(node.name): node for node in self._model.graph.all_nodes()}
        pinned = dict.fromkeys(self._match(pins), "pinned by the user")
        self._layers: list[str] = []
        self._units: list[str] = []
        if precision == "fp32":
            return
        first = reference.cases[0]
        shapes = (
            tensor_shapes(self._model, first.inputs)
            if runnable or precision in QUANTISED
            else inferred_shapes(self._model, first.shapes)
        )
        self._costs = {name: operations(node, shapes) for name, node in self._nodes.items()}
        self._units = [str(node.name) for node in narrowable(self._model, self.recipe.dtype)]
        # The search gives up early items first, so the costly ones come last.
        self._units.sort(key=lambda n: self._costs[n] if self._nodes[n].op_type in _HEAVY else 0)
        reasons = guarded(self._model, self.recipe.dtype) | pinned
        self._widen(wide={name: reasons[name] for name in self._units if name in reasons})
        self._start = self.recipe
        if precision in QUANTISED:
            self._layers = [str(node.name) for node in quantise.layers(self._model)]
            if not self._layers:
                raise InputError(
                    f"The model has no convolution or matrix product with FP32 weights to put in "
                    f"{precision}. Use --precision fp16."
                )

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

    def _with(self, **more: dict[str, Any]) -> Recipe:
        merged = {key: getattr(self.recipe, key) | value for key, value in more.items()}
        return dataclasses.replace(self.recipe, **merged)

    def _widen(self, **more: dict[str, Any]) -> None:
        self.recipe = self._with(**more)

    def graph(self) -> ir.Model:
        return self.recipe.apply(self._model)

    def _emulate(self, graph: ir.Model) -> OnnxRunner:
        self._evaluations += 1
        log.log(DETAIL, "evaluation %d", self._evaluations)
        return OnnxRunner(graph, literal=True)

    def _first_miss(self, recipe: Recipe, cases: Sequence[Case], tolerance: float) -> Case | None:
        runner = self._emulate(recipe.apply(self._model))
        return next(
            (c for c in cases if not self._reference.judge(runner, c, tolerance).passed), None
        )

    def _harm_of(self, layers: Collection[str], ranges: dict[str, float], case: Case) -> float:
        """The error from quantising these layers alone. The rest stays FP32, which is quicker."""
        others = set(self._layers).difference(layers)
        model = quantise.quantise(self._model, self.recipe.precision, ranges, others)
        outputs = self._reference.judge(self._emulate(model), case, 0).outputs
        return max(max(output.error, output.channel_error / 5) for output in outputs)

    def fit(self, tolerance: float) -> None:
        """Widen until the graph meets the tolerance on ONNX Runtime, with true rounding."""
        precision = self.recipe.precision
        if precision == "fp32" or not self._runnable:
            return
        log.info("Fitting %s to a tolerance of %.3g", precision, tolerance)
        if not self._layers:
            self._fit("wide", tolerance, self._float_order, self._float_reasons)
            return
        quantised = self.recipe.unquantised
        self._widen(unquantised=dict.fromkeys(self._layers, ""))
        self._fit("wide", tolerance / 3, self._float_order, self._float_reasons)
        self.recipe = dataclasses.replace(self.recipe, unquantised=quantised)
        if precision in CALIBRATED and not self.recipe.ranges:
            self._choose_ranges()
        self._fit("unquantised", tolerance, self._layer_order, self._layer_reasons)

    def _fit(
        self,
        part: str,
        tolerance: float,
        order: Callable[[Case], list[str]],
        reasons: Callable[[list[str], Case], dict[str, str]],
    ) -> None:
        """Search on the smallest case that misses, and add cases only while others still miss."""
        cases = sorted(self._reference.cases, key=lambda case: case.size)
        missed: list[Case] = []

        def passes(names: list[str]) -> bool:
            trial = self._with(**{part: dict.fromkeys(names, "")})
            return self._first_miss(trial, missed[::-1], _AIM * tolerance) is None

        while case := self._first_miss(self.recipe, cases, tolerance):
            missed.append(case)
            if not (names := needed_items(order(case), passes, EMULATED_TRIALS)):
                return
            self._widen(**{part: reasons(names, case)})

    def _float_order(self, _: Case | None = None) -> list[str]:
        return [name for name in self._units if name not in self.recipe.wide]

    def _float_reasons(self, names: list[str], case: Case) -> dict[str, str]:
        return diagnose(self._model, names, case.inputs, self.recipe.dtype)

    def _quantised(self) -> list[str]:
        floating = self.recipe.unquantised | self.recipe.wide
        return [name for name in self._layers if name not in floating]

    def _layer_order(self, case: Case) -> list[str]:
        """The layers still quantised, the most harmful first.

        Each is measured on its own or, in a large model, with a few neighbours.
        """
        names = self._quantised()
        fresh = [name for name in names if name not in self._harm]
        size = 1 if len(fresh) <= _MOST_MEASURED else math.ceil(2 * len(fresh) / _MOST_MEASURED)
        company = f"with {size - 1} neighbours" if size > 1 else "alone"
        for start in range(0, len(fresh), size):
            harm = self._harm_of(group := fresh[start : start + size], self.recipe.ranges, case)
            reason = f"sensitive: quantised {company}, it causes an error of {harm:.2g}"
            self._harm |= dict.fromkeys(group, (harm, reason))
        return sorted(names, key=self._harm.__getitem__, reverse=True)

    def _layer_reasons(self, names: list[str], _: Case) -> dict[str, str]:
        return {name: self._harm[name][1] for name in names}

    def _choose_ranges(self) -> None:
        """By the method that was named, or else by the one that does best."""
        assert self._calibration is not None
        ranges, case = self._calibration.ranges, self._reference.cases[0]
        self._calibrator = self._calibrator or min(
            ranges, key=lambda method: self._harm_of(self._quantised(), ranges[method], case)
        )
        self._widen(ranges=ranges[self._calibrator])

    def fit_by(self, passes: Callable[[ir.Model], bool]) -> None:
        """Widen until a costlier judge, such as the engine, agrees, or nothing is left."""
        reason = "the result missed the tolerance without this, though the emulation did not"
        layers = self._layer_order(self._reference.cases[0])
        for part, order in (("unquantised", layers), ("wide", self._float_order())):

            def trial(names: list[str], part: str = part) -> bool:
                self._evaluations += 1
                return passes(self._with(**{part: dict.fromkeys(names, "")}).apply(self._model))

            if order and trial(order):
                self._widen(
                    **{part: dict.fromkeys(needed_items(order, trial, REAL_TRIALS), reason)}
                )
                return
            self._widen(**{part: dict.fromkeys(order, reason)})

    def narrowest_verification(self, tolerance: float) -> Verification:
        """What the graph gives before any search, to show how far off that is."""
        recipe = dataclasses.replace(self._start, ranges=self.recipe.ranges)
        return self._reference.check(self._emulate(recipe.apply(self._model)), tolerance)

    def mix(self) -> Mix:
        recipe = self.recipe
        if recipe.precision == "fp32":
            return Mix(0.0, (), 0, None)
        already = [
            name for name, node in self._nodes.items() if node.outputs[0].dtype == recipe.dtype
        ]
        narrow = self._quantised() if self._layers else {*self._float_order(), *already}
        total = sum(self._costs.values())
        kept = {name: ("fp16", reason) for name, reason in recipe.unquantised.items()}
        kept |= {name: ("fp32", reason) for name, reason in recipe.wide.items()}
        return Mix(
            narrow_share=sum(self._costs[name] for name in narrow) / total if total else 1.0,
            kept_wide=tuple(
                KeptNode(name, node.op_type, *kept[name])
                for name, node in self._nodes.items()
                if name in kept
            ),
            evaluations=self._evaluations,
            calibrator=self._calibrator if recipe.ranges else None,
        )
