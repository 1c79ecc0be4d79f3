"""Tells whether quantizing has paid."""

import logging
from dataclasses import replace

from trtsmith.errors import TrtsmithError
from trtsmith.formats.records import Trial, Types
from trtsmith.optimize.driver import Driver
from trtsmith.optimize.outcome import Fitted
from trtsmith.optimize.speed.clock import Clock

log = logging.getLogger(__name__)

_OPTION = "fp16, for comparison"


def timed_against_fp16(driver: Driver, fitted: Fitted, clock: Clock) -> Fitted:
    """Add what an engine with no quantized layer takes. That one is neither verified nor kept."""
    own, compiler = fitted.outcome.recipe, driver.compiler
    precision = own.types.precision
    plain = compiler.default_recipe(Types("fp16", own.types.wide, fp16_io=own.types.fp16_io))
    plain = replace(plain, exact_profiles=own.exact_profiles, settings=own.settings)
    if own.rewrites:
        plain = replace(plain, rewrites=compiler.usual_rewrites)
    log.info("Timing %s against fp16", precision)
    try:
        quantised, in_fp16 = (driver.time(recipe, clock) for recipe in (own, plain))
    except TrtsmithError as error:
        note = f"It is not known whether {precision} is faster than fp16, because {error}"
        return replace(fitted, notes=(*fitted.notes, note))
    fp16_wins, words = in_fp16.beats(quantised)
    fitted = replace(fitted, trials=(*fitted.trials, Trial(_OPTION, False, words, in_fp16.ms)))
    if quantised.beats(in_fp16)[0]:
        return fitted
    note = (
        f"On this GPU, {precision} is {'slower' if fp16_wins else 'no faster'} than fp16: "
        f"{quantised.ms:.3g} ms against {in_fp16.ms:.3g} ms. Unless you need the smaller weights, "
        "build with --precision fp16."
    )
    return replace(fitted, notes=(*fitted.notes, note))
