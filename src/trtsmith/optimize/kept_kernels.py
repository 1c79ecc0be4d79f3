"""Gathers the kernels that a first `load` and `run` will need, to be written beside the plan."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from trtsmith.compile.plan import Plan
from trtsmith.core.files import sha256
from trtsmith.core.shapes import Shapes, choose_profile, exact_profile
from trtsmith.core.side_by_side import side_by_side
from trtsmith.errors import ExecutionError, InputError, UnavailableError
from trtsmith.formats.kernels_file import Owner
from trtsmith.formats.options.named_sizes import resolve_sizes
from trtsmith.optimize.compiler import Compiler
from trtsmith.tasks.results.usual_shapes import usual_shapes

log = logging.getLogger(__name__)

_MOST_SHAPES = 6  # Of those that nobody has named. Each adds its compilation to the build.


class KeptKernels(NamedTuple):
    owner: Owner
    by_profile: dict[int, bytes]


def keep_kernels(compiler: Compiler, plan: Plan) -> KeptKernels | None:
    """Complete this machine's cache for the plan, and return what it holds, if anything."""
    toolchain, gpu = compiler.builder.toolchain, compiler.builder.gpu
    if not (gpu and toolchain.runs_here and toolchain.compiles_at_run_time):
        return None
    try:
        _compile(compiler, plan)
    except (ExecutionError, InputError, UnavailableError) as error:
        log.warning("The engine is verified, but its sizes were not compiled ahead. %s", error)
    owner = Owner(sha256([plan.path]), toolchain.version, gpu.name)
    blobs = {n: blob for n in range(len(plan.profiles)) if (blob := owner.cached(n).read())}
    return KeptKernels(owner, blobs) if blobs else None


def _compile(compiler: Compiler, plan: Plan) -> None:
    """Run each profile's shapes in one process.

    The check has run some of them, but in several processes, and a profile's cache holds only the
    kernels of the process that wrote it last. An exact profile has one shape, and so is complete.
    """
    reference, spec = compiler.model.reference, compiler.spec
    shapes = resolve_sizes(spec.sizes, reference.profiles)
    if not plan.values:  # Those of a shape input would decide the kernels too.
        usual = usual_shapes(
            plan.inputs,
            plan.outputs,
            reference.profiles,
            spec.processor,
            reference.independent_samples,
        )
        shapes += [each for each in usual if exact_profile(each) not in plan.profiles][
            :_MOST_SHAPES
        ]
    by_profile: dict[int, list[Shapes]] = {}
    for each in shapes:
        by_profile.setdefault(choose_profile(plan.profiles, each), []).append(each)

    def run(own: Sequence[Shapes]) -> None:
        with compiler.builder.load(plan) as engine:
            engine.compile_ahead(own)

    side_by_side(run, by_profile.values(), compiler.width)
