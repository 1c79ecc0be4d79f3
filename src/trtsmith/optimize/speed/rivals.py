"""Those who propose a recipe that may be faster than the best so far."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from trtsmith.core.shapes import exact_profile
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Trial
from trtsmith.graph.describe import precision_of
from trtsmith.graph.names import MARK
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.driver import Driver
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.outcome import Outcome
from trtsmith.optimize.speed.clock import Clock, timed_cases
from trtsmith.optimize.speed.forms import fastest_forms
from trtsmith.optimize.speed.roofline import work_of
from trtsmith.passes.rewrites import apply_rewrites, rewrites

log = logging.getLogger(__name__)

_LEAST_GAIN = 0.02  # Of an exact profile, which costs bytes and compiling.


class Rival(NamedTuple):
    option: str  # How the result's trials name it.
    propose: Callable[[Outcome], Recipe | None]
    is_lighter: bool = False  # Then it wins unless it is slower.


NO_REWRITES = Rival("no rewrites", lambda best: replace(best.recipe, rewrites={}))
NO_EXACT_PROFILES = Rival(
    "without exact profiles",
    lambda best: replace(best.recipe, exact_profiles=()) if best.recipe.exact_profiles else None,
)


def plainer(start: Outcome) -> Iterator[Rival]:
    if start.recipe.rewrites:
        yield NO_REWRITES
    if start.recipe.exact_profiles:
        yield NO_EXACT_PROFILES


def rewritten(compiler: Compiler, start: Outcome) -> list[Rival]:
    """Try the rewrites that are RTX's defaults, if any of them changes the graph."""
    recipe = start.graphs.final(replace(start.recipe, rewrites=compiler.usual_rewrites))[1]
    return [Rival("the usual rewrites", lambda _: recipe)] if recipe.rewrites else []


def by_layer(driver: Driver, clock: Clock, seconds: float, trials: list[Trial]) -> Rival:
    """Time the rewrites of the layers that are furthest from their rooflines. Add to `trials`."""
    compiler = driver.compiler

    def propose(best: Outcome) -> Recipe | None:
        log.info("Profiling the engine's layers")
        case, recipe, typed = timed_cases(compiler)[0], best.recipe, best.typed
        work, precision = work_of(compiler.model.graph, case.shapes), precision_of(typed)
        with compiler.workbench(recipe, seconds) as bench:
            layers, limits = clock.layer_seconds(compiler, best, case), clock.limits(compiler)
            room = {
                name: taken - (limits.seconds(nodes, work, precision) or 0)
                for nodes, _, taken in layers
                for name in nodes
            }
            usual = {
                node.partition(MARK)[0]: name
                for name, nodes in reversed(list(recipe.rewrites.items()))
                for node in (nodes or () if rewrites()[name].by_layer else ())
            }
            gpu, total = compiler.builder.gpu, sum(taken for *_, taken in layers)
            machine = f"{gpu and gpu.name} {compiler.builder.toolchain.title} {recipe.settings}"
            whole = Part(typed, exact_profile(case.shapes), case.inputs)
            timed, found = fastest_forms(
                whole, usual, room, total, bench, machine, clock.part_seconds
            )
        trials.extend(found)
        places = apply_rewrites(typed, dict.fromkeys(recipe.rewrites), timed)[1]
        return replace(recipe, rewrites=places) if timed and places != recipe.rewrites else None

    return Rival("the fastest rewrite of each layer", propose)


def lighter(driver: Driver, clock: Clock, start: Outcome) -> list[Rival]:
    """Drop the exact profiles at whose shape the range's own runs as fast."""
    recipes = start.recipe, replace(start.recipe, exact_profiles=())
    times = (driver.time(recipe, clock).by_case for recipe in recipes)
    idle = [
        exact_profile(case.shapes)
        for case, with_it, without in zip(timed_cases(driver.compiler), *times, strict=True)
        if with_it > (1 - _LEAST_GAIN) * without
    ]

    def propose(best: Outcome) -> Recipe | None:
        kept = tuple(each for each in best.recipe.exact_profiles if each not in idle)
        return (
            None
            if kept == best.recipe.exact_profiles
            else replace(best.recipe, exact_profiles=kept)
        )

    return [Rival("without the exact profiles that gain nothing", propose, is_lighter=True)]


def single_changes(compiler: Compiler, start: Outcome) -> Iterator[Rival]:
    """Yield what `--tune` tries, one after the other."""

    def setting(**values: Any) -> Callable[[Outcome], Recipe]:
        return lambda best: replace(best.recipe, settings=replace(best.recipe.settings, **values))

    def toggle(name: str) -> Callable[[Outcome], Recipe | None]:
        def propose(best: Outcome) -> Recipe | None:
            recipe = best.recipe.without([name])
            if name not in chosen:
                recipe = replace(recipe, rewrites={**recipe.rewrites, name: None})
            return None if best.graphs.final(recipe)[1].key == best.recipe.key else recipe

        return propose

    chosen = start.recipe.rewrites
    for name, each in sorted(rewrites().items(), key=lambda item: item[0] in chosen):
        if not each.timed_only and (name in chosen or each(start.typed).changes):
            yield Rival(f"{'without' if name in chosen else 'with'} {name}", toggle(name))
    if compiler.spec.optimization_level is None:
        yield Rival("optimization level 5", setting(optimization_level=5))
    for streams in (0, 4) if compiler.spec.aux_streams is None else ():
        yield Rival(f"{streams} auxiliary streams", setting(aux_streams=streams))
    if start.recipe.exact_profiles:
        yield NO_EXACT_PROFILES
