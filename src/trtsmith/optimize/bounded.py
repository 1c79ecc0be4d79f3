"""Builds and verifies the bounded plan of an engine that suppresses boxes in a loop."""

import logging
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.compile.plan import Plan
from trtsmith.errors import TrtsmithError
from trtsmith.formats.padding import Padding
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.kept_kernels import KeptKernels, keep_kernels
from trtsmith.optimize.outcome import Outcome
from trtsmith.tasks.kinds.boxes.decoding import SUPPRESSED
from trtsmith.tasks.steps.grafting import redecoded
from trtsmith.verification.both_plans import BothPlans

log = logging.getLogger(__name__)

_CANDIDATES = 256


class Bounded(NamedTuple):
    plan: Plan
    kernels: KeptKernels | None


def build_bounded(compiler: Compiler, engine: Outcome) -> Bounded | None:
    """There is none unless it has run here and passed."""
    if not (graph := _graph(compiler, engine)):
        return None
    log.info("Building the plan for frames that are not crowded")
    settings = vars(engine.recipe.settings)
    try:
        plan = compiler.builder.build(graph, engine.plan.profiles, engine.plan.values, **settings)
        if not (why := _fault(compiler, plan, engine)):
            return Bounded(plan, keep_kernels(compiler, plan))
    except TrtsmithError as error:
        why = str(error)
    log.warning("The engine is verified, but has no bounded plan for single frames. %s", why)
    return None


def _fault(compiler: Compiler, plan: Plan, engine: Outcome) -> str:
    if Padding(plan.outputs).outputs != engine.plan.outputs:
        return "Its outputs would have other types."
    with compiler.loaded(plan) as bounded, compiler.loaded(engine.plan) as looping:
        found = compiler.judge(engine, both := BothPlans(bounded, looping))
    if not found.passed:
        return found.first_miss()
    return "" if both.has_answered_everywhere else "The samples are too crowded to check one."


def _graph(compiler: Compiler, engine: Outcome) -> ir.Model | None:
    """Return the engine's, with the decoding that --max-candidates gives."""
    spec, steps = compiler.spec, compiler.model.export.source.around
    if (
        not (steps and (own := steps.decoding))
        or own.layout not in SUPPRESSED
        or own.max_candidates
    ):
        return None
    is_plain = not (spec.refit or spec.strip_weights or spec.version_compatible or spec.plugins)
    if not (compiler.builder.toolchain.runs_here and is_plain and spec.exact_budget != 0):
        return None
    steps = replace(steps, decoding=replace(own, max_candidates=_CANDIDATES))
    return redecoded(engine.graph, steps, engine.recipe.profiles)
