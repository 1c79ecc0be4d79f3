"""Progress goes to the `trtsmith` logger: steps at INFO, and movement within a step at DETAIL."""

import contextlib
import ctypes
import io
import logging
import os
import sys
import tempfile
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


@contextlib.contextmanager
def printing_to(log: logging.Logger) -> Iterator[None]:
    """Send standard output to the debug log, whether Python or native code writes it."""
    text = io.StringIO()
    with tempfile.TemporaryFile() as file:
        try:
            with contextlib.ExitStack() as stack:
                _flush_output()
                with contextlib.suppress(OSError):  # The process may have no standard output.
                    stack.callback(os.close, kept := os.dup(1))
                    stack.callback(os.dup2, kept, 1)
                    os.dup2(file.fileno(), 1)
                stack.callback(_flush_output)
                stack.enter_context(contextlib.redirect_stdout(text))
                yield
        finally:
            file.seek(0)
            if printed := text.getvalue() + file.read().decode(errors="replace"):
                log.debug("%s", printed)


def _flush_output() -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError):
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
