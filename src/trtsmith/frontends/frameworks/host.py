"""The one model that a child process holds, and the calls that reach it."""

import logging
from collections.abc import Callable
from typing import Any

from trtsmith.errors import TrtsmithError
from trtsmith.frontends.frameworks import opening
from trtsmith.frontends.frameworks.adapter import Adapter, summary

log = logging.getLogger(__name__)

_held: list[Adapter] = []


class FrameworkError(TrtsmithError):
    """The framework's own error, for the caller to put in context."""


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (TrtsmithError, MemoryError):
        raise
    except Exception as error:
        log.debug("The framework failed.", exc_info=True)
        raise FrameworkError(summary(error)) from error


def load(origin: opening.Origin, example: Any, functions: opening.Functions) -> None:
    _held[:] = [attempt(opening.open_model, origin, example, functions)]


def call(method: str, *arguments: Any) -> Any:
    return attempt(getattr(_held[0], method), *arguments)
