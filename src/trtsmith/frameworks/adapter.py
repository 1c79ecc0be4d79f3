"""What every framework's model offers, and the plain records that it answers with."""

import abc
import contextlib
import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsmith.core import trees
from trtsmith.core.timing import Latency, time_calls
from trtsmith.errors import InputError, TrtsmithError, UnavailableError
from trtsmith.frameworks.fingerprints import Step

Arrays = dict[str, np.ndarray]
Axes = dict[str, tuple[int | None, ...]]  # By input, with None for an axis that is to be dynamic.


@dataclass(frozen=True)
class Declared:
    """What the model, or an example of its inputs, says about one input."""

    name: str
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None  # Binding, with None for a dynamic axis.
    usual: tuple[int, ...] | None = None  # The shape to use unless the user gives another.
    required: bool = True

    @classmethod
    def of_spec(cls, spec: Any) -> "Declared":
        """From Paddle's `InputSpec` or TensorFlow's `TensorSpec`."""
        shape = tuple(None if size is None or size < 0 else size for size in spec.shape)
        return cls(spec.name or "", cls.dtype_name(spec.dtype), shape)

    @staticmethod
    def dtype_name(dtype: Any) -> str:
        """NumPy's name for any framework's type."""
        name = str(getattr(dtype, "name", dtype)).rpartition(".")[2]
        return name.lower().replace("fp", "float").replace("bf16", "bfloat16")


@dataclass(frozen=True)
class Description:
    framework: str
    inputs: tuple[Declared, ...]
    takes_any_name: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Export:
    """`convert(*arguments, path)` is to write the ONNX file, in a process that may be lost."""

    inputs: tuple[str, ...]  # The graph's name for each input. Outputs go by position.
    convert: Callable[..., None] | None = None  # None if the file is written already.
    arguments: tuple[Any, ...] = ()


class Adapter(abc.ABC):
    """One model. Its outputs are named, and their nesting is noted, by `run`."""

    framework: str
    inputs: tuple[Declared, ...] = ()
    takes_any_name = False
    notes: tuple[str, ...] = ()
    device = "CPU"  # Where the last run really was.
    _output_names: tuple[str, ...] = ()  # Where the model has names of its own.
    _output_tree: trees.Tree | None = None

    def describe(self) -> Description:
        return Description(self.framework, self.inputs, self.takes_any_name, self.notes)

    def use_gpu(self, index: int | None) -> None:  # noqa: B027
        """For timing: run as users would, on this GPU, or on the first if there is one."""

    def use_cpu(self) -> None:  # noqa: B027
        """For timing likewise."""

    @abc.abstractmethod
    def _forward(self, inputs: Arrays) -> Any:
        """The framework's own tensors, nested as the model gives them."""

    def _to_numpy(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor)

    def run(self, inputs: Arrays) -> Arrays:
        own_names = iter(self._output_names)

        def name(route: trees.Route, _: Any) -> str:
            label = trees.dotted(route)
            if not route or isinstance(route[0], int):
                label = next(own_names, f"output_{label}".rstrip("_"))
            return f"{label}_output" if label in inputs else label

        self._output_tree, tensors = trees.flatten(self._forward(inputs), name)
        if not tensors:
            raise InputError("The model returns no tensor. Check what its forward method returns.")
        return {label: self._to_numpy(tensor) for label, tensor in tensors.items()}

    def ran_on(self) -> str:
        return f"{self.framework}, {self.device}"

    def latency(self, inputs: Arrays, seconds: float) -> Latency:
        """Results are fetched to the host, which also waits for the device."""
        return time_calls(lambda: self.run(inputs), seconds)

    def structure(self) -> dict[str, Any] | None:
        """How the model is called, and what it returns, for a stand-in to imitate."""
        return None

    def digest(self) -> str | None:
        """A hash of the weights, for a model that no file fixes."""
        return None

    @abc.abstractmethod
    def exporters(self, opset: int | None) -> list[str]:
        """The exporters that can take this model, best first."""

    @abc.abstractmethod
    def export(
        self, exporter: str, example: Arrays, axes: Axes, opset: int | None, path: str
    ) -> Export: ...

    def doubtful_shapes(self, bounds: Any) -> list[list[tuple[int, ...]]]:
        """Input shapes that the last export may have got wrong, within each axis's `bounds`."""
        return []

    def steps(self, inputs: Arrays) -> list[Step]:
        """What each layer took and gave, in the order of execution, where that can be seen."""
        return []


def digest_of(weights: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in weights:
        digest.update(str(array.shape).encode() + array.tobytes())
    return digest.hexdigest()


_PACKAGES = {
    "torch": "torch",
    "safetensors": "safetensors",
    "paddle": "paddlepaddle paddle2onnx setuptools packaging",
    "paddle2onnx": "paddle2onnx setuptools packaging",
    "tensorflow": "tensorflow tf2onnx",
    "keras": "tensorflow tf2onnx",
}


def missing(module: str, why: object) -> UnavailableError:
    top = module.partition(".")[0]
    return UnavailableError(
        f"This model needs {top}, which cannot be imported ({why}). Run `{sys.executable} -m pip "
        f"install {_PACKAGES.get(top, top)}`, or name an interpreter that has it with --python."
    )


def weights_alone(path: object) -> InputError:
    return InputError(
        f"'{path}' holds weights, but not the network. Name a function that builds it: "
        f"trtsmith build models.py:make_model --weights {path}"
    )


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise missing(module, error) from error


def summary(error: BaseException) -> str:
    """Frameworks wrap their errors in pages of advice. The innermost says what happened."""
    while error.__cause__:
        error = error.__cause__
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    errors = [line for line in lines if "Error: " in line]
    return f"{type(error).__name__}: {' '.join(errors[-1:] or lines[:3])[:500]}".rstrip(". ") + "."


@contextlib.contextmanager
def reading(what: object, advice: str = "Save or copy it again.") -> Iterator[None]:
    try:
        yield
    except (TrtsmithError, MemoryError):
        raise
    except ModuleNotFoundError as error:
        if (name := str(error.name)).partition(".")[0] in _PACKAGES:
            raise missing(name, error) from error
        raise UnavailableError(
            f"'{what}' needs the module {name!r}. Install it, or run trtsmith in the folder that "
            "holds it."
        ) from error
    except Exception as error:
        raise InputError(f"'{what}' cannot be loaded. {summary(error)} {advice}") from error
