"""Leaves the kernels of the named sizes in this machine's cache."""

import logging

from trtsmith.errors import ExecutionError, InputError, UnavailableError
from trtsmith.formats.options.named_sizes import resolve_sizes
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.outcome import Outcome

log = logging.getLogger(__name__)


def keep_kernels(compiler: Compiler, engine: Outcome) -> None:
    """Compile the sizes in one process, as `load` will.

    The check has run them all, but in several processes, and a profile's cache holds only the
    kernels of the process that wrote it last.
    """
    toolchain = compiler.builder.toolchain
    if not (compiler.spec.sizes and toolchain.runs_here and toolchain.compiles_at_run_time):
        return
    sizes = resolve_sizes(compiler.spec.sizes, compiler.model.reference.profiles)
    try:
        with compiler.builder.load(engine.plan) as loaded:
            loaded.compile_ahead(sizes)
    except (ExecutionError, InputError, UnavailableError) as error:
        log.warning("The engine is verified, but its sizes were not compiled ahead. %s", error)
