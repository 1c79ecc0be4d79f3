"""Rewords the runtime's warning of a call that waited for kernels, whose advice is for `load`."""

import contextvars
import logging

from trtsmith.runtime import stalls

# The part whose engine this thread is calling. It is empty while that engine is on trial.
calling: contextvars.ContextVar[str | None] = contextvars.ContextVar("calling", default=None)


def _reword(record: logging.LogRecord) -> bool:
    if (part := calling.get()) is None or record.funcName != stalls.tell_of_compiling.__name__:
        return True
    record.args = (part,)
    record.msg = (
        "A call of %s waited while kernels were compiled for a new shape. They are cached, also "
        "for later processes. To compile ahead, warm your pipeline up with typical inputs."
    )
    return bool(part)


stalls.log.addFilter(_reword)
