"""Finds a recipe that passes, in the precision that was asked for or in the fastest."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trtsmith.compile.capability import lack_in_words, lacking, refusal
from trtsmith.compile.narrow_parsing import rejected_when_narrow
from trtsmith.compile.parser_gaps import wide_nodes
from trtsmith.core.tensors import some_names
from trtsmith.errors import BuildError, TrtsmithError
from trtsmith.formats.options.precisions import CALIBRATED
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Trial, Types, Workaround
from trtsmith.optimize.driver import Driver, Proposer
from trtsmith.optimize.outcome import Fitted, Timing
from trtsmith.optimize.proposers.profiles import FewerProfiles
from trtsmith.optimize.proposers.rewrites import FewerRewrites
from trtsmith.optimize.proposers.rounding import LessRounding
from trtsmith.optimize.proposers.types import WiderTypes
from trtsmith.optimize.proposers.workarounds import Refusal, Workarounds
from trtsmith.optimize.speed.against_fp16 import timed_against_fp16
from trtsmith.optimize.speed.clock import Clock
from trtsmith.optimize.speed.tuning import evaluate_beside_its_rival, speed_up
from trtsmith.passes.precision import quantise
from trtsmith.passes.precision.arithmetic import Arithmetic
from trtsmith.passes.precision.calibration import Calibration
from trtsmith.passes.workarounds.sums import layers_in, sum_in_fp32, with_every_product
from trtsmith.runtime.tensorrt.messages import ParseError

_AUTO = ("fp16", "bf16", "int8", "fp8", "int8-weights", "fp32")


def find_graph(
    driver: Driver, precision: str, calibration: Calibration | None, wide: Mapping[str, str]
) -> Fitted:
    types = WiderTypes(driver, calibration, precision, wide, Recipe)
    outcome = driver.search(types.first, [types])
    return Fitted(outcome, types.search.mix(outcome.recipe), tuple(types.notes(outcome.recipe)))


class EngineSearch:
    def __init__(self, driver: Driver, output: Path | None = None) -> None:
        """A graph that shows a fault of TensorRT is saved beside `output`."""
        self.driver, self._compiler = driver, driver.compiler
        self._workarounds = Workarounds(driver)
        self._rounding = LessRounding(driver, self._workarounds)
        self.menders: list[Proposer] = [  # All that leave the types as they are.
            FewerProfiles(),
            self._rounding,
            self._workarounds,
            FewerRewrites(self._compiler),
            Refusal(self._workarounds, self._compiler.builder.toolchain.title, output),
        ]

    def recipe_of(self, types: Types) -> Recipe:
        recipe = self._workarounds.with_known(self._compiler.default_recipe(types))
        recipe = recipe.without(self._rounding.dropped(types.precision))
        if self._compiler.spec.fp32_sums and (
            names := layers_in(self.driver.graphs.final(with_every_product(recipe))[0])
        ):
            sums = Workaround(sum_in_fp32.name, names, "")
            recipe = replace(recipe, workarounds=(*recipe.workarounds, sums))
        return recipe

    def fastest(self, calibration: Calibration | None, clock: Clock | None) -> Fitted:
        """There is no `clock` where engines cannot run."""
        precision, spec = self.driver.spec.precision, self._compiler.spec
        if precision == "auto":
            fitted = self._in_any_precision(calibration, clock)
        else:
            fitted = self.in_precision(precision, calibration, clock)
        fitted = speed_up(self.driver, fitted, clock) if clock else fitted
        if clock and precision in CALIBRATED and spec.layer_seconds != 0 and spec.dla is None:
            fitted = timed_against_fp16(self.driver, fitted, clock)
        notes = (note for each in self.menders for note in each.notes(fitted.outcome.recipe))
        return replace(fitted, notes=(*fitted.notes, *notes))

    def in_precision(
        self, precision: str, calibration: Calibration | None, clock: Clock | None = None
    ) -> Fitted:
        """With a `clock`, the result is going to be timed."""
        builder, graph = self._compiler.builder, self.driver.model.graph
        floats = self._unquantisable(precision) if precision in CALIBRATED else {}

        def search(wide: Mapping[str, str]) -> Fitted:
            types = WiderTypes(
                self.driver, calibration, precision, wide, self.recipe_of, self._builds, floats
            )
            if clock:
                evaluate_beside_its_rival(self.driver, types.first, clock)
            outcome = self.driver.search(types.first, [*self.menders, types])
            notes = list(types.notes(outcome.recipe))
            if left := [name for name in floats if name not in outcome.recipe.types.wide]:
                notes.append(f"{floats[left[0]]}. So these stay in fp16: {some_names(left)}.")
            return Fitted(outcome, types.search.mix(outcome.recipe), tuple(notes))

        wide = wide_nodes(graph, builder.toolchain.parser_version, precision)
        try:
            return search(wide)
        except ParseError:
            if not (rejected := rejected_when_narrow(builder, graph, precision)):
                raise
        return search(wide | rejected)

    def _unquantisable(self, precision: str) -> dict[str, str]:
        """Ask TensorRT which layers must stay float, as the search for a quantized graph is slow.

        If they do most of the work, only a user who pins nodes is taken to want such a mix.
        """
        builder, model = self._compiler.builder, self.driver.model
        graph = self.driver.graphs.in_floats(precision)[0]
        layers = {str(node.name): node.op_type for node in quantise.layers(graph)}
        if not (lacked := lacking(builder, {*layers.values()}, precision)):
            return {}
        floats = [name for name, operator in layers.items() if operator in lacked]
        work = Arithmetic(graph, precision, model.reference, model.runnable)
        are_most = work.share(floats) > work.share(layers) / 2
        if len(floats) == len(layers) or (are_most and not self.driver.spec.keep_wide):
            raise refusal(builder, graph, lacked, precision)
        return dict.fromkeys(floats, lack_in_words(builder, lacked, precision))

    def _builds(self, types: Types) -> bool:
        graph, recipe = self.driver.graphs.final(self._compiler.default_recipe(types))
        try:
            self._compiler.builder.build(graph, recipe.profiles, self.driver.model.values).delete()
        except BuildError:
            return False
        return True

    def _in_any_precision(self, calibration: Calibration | None, clock: Clock | None) -> Fitted:
        found: list[tuple[Timing, Fitted]] = []
        trials, failures = [], []
        for precision in _AUTO if clock else ("fp16", "fp32"):
            if precision in CALIBRATED and calibration is None:
                trials.append(Trial(precision, False, "not tried: it needs --data"))
                continue
            try:
                fitted = self.in_precision(precision, calibration)
            except TrtsmithError as error:
                trials.append(Trial(precision, False, str(error)))
                failures.append(error)
                continue
            if not clock:
                reason = (
                    "nothing was timed, as the engine cannot run here; "
                    "chosen as the first of fp16 and fp32 that meets the tolerance"
                )
                return replace(fitted, trials=(*trials, Trial(precision, True, reason)))
            found.append((self.driver.time(fitted.outcome.recipe, clock), fitted))
        if not found:
            raise failures[-1]
        best_time, best = found[0]
        for timing, fitted in found[1:]:
            if timing.beats(best_time)[0]:
                best_time, best = timing, fitted
        for timing, fitted in found:
            kept = fitted is best
            reason = "the fastest that meets the tolerance" if kept else timing.beats(best_time)[1]
            trials.append(Trial(fitted.outcome.recipe.types.precision, kept, reason, timing.ms))
        return replace(best, trials=tuple(trials))
