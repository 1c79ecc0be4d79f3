"""Progress goes to the `trtsmith` logger: steps at INFO, and movement within a step at DETAIL."""

import contextlib
import logging
from collections.abc import Iterator

DETAIL = 15
GRAPH_LIBRARIES = ("onnx_ir", "onnxscript")


def advance(log: logging.Logger, done: int, total: int) -> None:
    """Report a count that the terminal can draw as a bar."""
    log.log(DETAIL, "%d of %d", done, total, extra={"done": done, "total": total})


@contextlib.contextmanager
def logging_at(level: int, *names: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield
