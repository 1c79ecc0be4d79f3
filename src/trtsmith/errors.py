"""The exception tree. Every message names the cause and the next step."""

from typing import Any


class TrtsmithError(Exception):
    """The base of all errors that trtsmith raises on purpose."""

    exit_status = 2


class InputError(TrtsmithError, ValueError):
    """A file, array or option cannot be used as given."""


class BuildError(TrtsmithError):
    """TensorRT refused the model, or crashed on it."""


class ExecutionError(TrtsmithError):
    """TensorRT, CUDA or ONNX Runtime failed while running a model."""


class UnavailableError(TrtsmithError):
    """This machine lacks something: a GPU, a driver, memory or a package."""

    exit_status = 3


class ToleranceError(TrtsmithError):
    """The result misses its tolerance. `verification` holds the measurements.

    It is `final` if TensorRT is at fault, so that no wider type can help.
    """

    exit_status = 1
    final = False  # Whether it is known that no wider precision would help.

    def __init__(self, message: str, verification: Any = None, *, final: bool = False) -> None:
        super().__init__(message)
        self.verification, self.final = verification, final
