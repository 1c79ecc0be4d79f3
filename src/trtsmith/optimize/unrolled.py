"""Builds and verifies the unrolled plan of an engine that suppresses boxes in a loop."""

import logging
from typing import NamedTuple

from trtsmith.compile.plan import Plan
from trtsmith.errors import BuildError, ExecutionError
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.kept_kernels import KeptKernels, keep_kernels
from trtsmith.optimize.outcome import Outcome
from trtsmith.tasks.kinds.boxes.unrolling import UNROLL
from trtsmith.verification.both_plans import BothPlans

log = logging.getLogger(__name__)


class Unrolled(NamedTuple):
    plan: Plan
    kernels: KeptKernels | None


def build_unrolled(compiler: Compiler, engine: Outcome) -> Unrolled | None:
    """There is none unless it has run here and passed."""
    spec, builder, edit = compiler.spec, compiler.builder, UNROLL(engine.graph)
    is_plain = not (spec.refit or spec.strip_weights or spec.version_compatible or spec.plugins)
    if not (edit.changes and builder.toolchain.runs_here and is_plain and spec.exact_budget != 0):
        return None
    log.info("Building the plan for frames that are not crowded")
    try:
        plan = builder.build(
            edit.model, engine.plan.profiles, engine.plan.values, **vars(engine.recipe.settings)
        )
        with compiler.loaded(plan) as unrolled, compiler.loaded(engine.plan) as looping:
            found = compiler.judge(engine.graph, both := BothPlans(unrolled, looping))
        if found.passed and both.has_answered_everywhere:
            return Unrolled(plan, keep_kernels(compiler, plan))
        why = "The samples are too crowded to check one." if found.passed else found.first_miss()
    except (BuildError, ExecutionError) as error:
        why = str(error)
    log.warning(
        "The engine is verified, but has no unrolled plan, so single frames are slower. %s", why
    )
    return None
