"""Progress goes to the `trtsmith` logger: steps at INFO, and movement within a step at DETAIL."""

import logging

DETAIL = 15


def advance(log: logging.Logger, done: int, total: int) -> None:
    """Report a count that the terminal can draw as a bar."""
    log.log(DETAIL, "%d of %d", done, total, extra={"done": done, "total": total})
