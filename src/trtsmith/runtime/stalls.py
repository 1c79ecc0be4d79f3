"""Tells the user of a call that had to compile. Its logger can be silenced by itself."""

import logging

from trtsmith.core.shapes import Shapes

log = logging.getLogger(__name__)


def tell(tensorrt: str, shapes: Shapes, can_be_named: bool) -> None:
    advice = (
        f"name your sizes: with --size at build or run, or with load(..., sizes=[{shapes}])"
        if can_be_named
        else "warm the engine up with the values that you use"
    )
    log.warning(
        "A call waited while %s compiled kernels, as each new shape will. To compile ahead, %s.",
        tensorrt,
        advice,
    )
