"""Engines inside a live PyTorch pipeline."""

import sys
from collections.abc import Callable
from typing import Any

from trtsmith.api.build import build
from trtsmith.api.export import export
from trtsmith.api.load import load
from trtsmith.core.resources import limited_to
from trtsmith.errors import InputError
from trtsmith.formats.options.commands import AccelerateSpec
from trtsmith.formats.options.options import takes
from trtsmith.inplace.results import Acceleration


@takes(AccelerateSpec)
def accelerate(target: Any, run: Callable[[], Any], **options: Any) -> Acceleration:
    """Speed up a PyTorch pipeline in place, and verify its final result.

    `target` is a module, or any object that holds modules. `run` uses it as you will, and returns
    its result; it is called many times. The largest parts that can be built get engines, and a call
    that `run` did not show falls back to PyTorch. Any failure leaves the target as it was.
    """
    spec = AccelerateSpec.of(options)
    if "torch" not in sys.modules:
        raise InputError("The target holds no PyTorch module. For other models, use build.")
    from trtsmith.inplace.accelerating import accelerate_in_place
    from trtsmith.inplace.workshop import Tools

    with limited_to(spec.jobs):
        return accelerate_in_place(target, run, spec, Tools(build, export, load))
