"""Options that several commands share, declared once as the parameters of a function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def taking(*groups: Command) -> Callable[[Command], Command]:
    """Give a command the options of these groups, which reach it through `**shared`."""

    def decorate(command: Command) -> Command:
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for function in (command, *groups)
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]

        @functools.wraps(command)
        def whole(**arguments: Any) -> None:
            command(**arguments)

        whole.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        whole.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return whole

    return decorate
