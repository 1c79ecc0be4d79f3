"""What every framework's model offers, and the plain records that it answers with."""

import abc
import contextlib
import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from trtsmith.core import trees
from trtsmith.core.files import state_of
from trtsmith.core.state import PREFIX, held_input
from trtsmith.core.tensors import Carry, Shape, StateInput
from trtsmith.core.timing import Latency, brief_ms, time_calls
from trtsmith.errors import InputError, TrtsmithError, UnavailableError
from trtsmith.frontends.frameworks.carrying import Uncarried, fed_inputs, find_carrier, trial_calls
from trtsmith.frontends.frameworks.fingerprints import Step
from trtsmith.frontends.frameworks.state import Carrier, State, first_call

Arrays = dict[str, np.ndarray]
Bounds = list[list[tuple[int, int]]]  # By input and axis: the least and the largest size.
Axes = dict[str, tuple[int | None, ...]]  # By input, with None for an axis that is to be dynamic.
# A last resort: of the exporters that fail, the others say more.
FREE_SIZES = "torch.onnx (torch.export, with free sizes)"
MARKS = "trtsmith.wide"  # The domain of the nodes Start and End, between which all stays FP32.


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
        """Read Paddle's `InputSpec` or TensorFlow's `TensorSpec`."""
        shape = tuple(None if size is None or size < 0 else size for size in spec.shape)
        return cls(spec.name or "", cls.dtype_name(spec.dtype), shape)

    @staticmethod
    def dtype_name(dtype: Any) -> str:
        """Give NumPy's name for any framework's type."""
        name = str(getattr(dtype, "name", dtype)).rpartition(".")[2]
        return name.lower().replace("fp", "float").replace("bf16", "bfloat16")


@dataclass(frozen=True)
class Parameters:
    inputs: tuple[Declared, ...]
    takes_any_name: bool = False
    optional_tensors: tuple[str, ...] = ()  # The parameters whose default is None, and may be one.
    likely_axes: tuple[int | None, ...] | None = None  # Of the first input, after the batch.
    most_tokens: int | None = None
    generates: bool = False  # Whether it is set to keep a key-value cache.


@dataclass(frozen=True)
class ExportJob:
    example: Arrays
    axes: Axes
    exporter: str = ""
    opset: int | None = None
    path: str = ""

    @property
    def aliases(self) -> tuple[str, ...]:
        """Names for the inputs that no exporter alters."""
        return tuple(f"trtsmith_input_{index}" for index in range(len(self.example)))


@dataclass(frozen=True)
class Conversion:
    inputs: tuple[str, ...]  # The graph's name for each input. Outputs go by position.
    write: Callable[[str], None] | None = None  # To a path. None if it is written already.
    decompositions: tuple[str, ...] = ()  # What was written in other operations, in words.
    replaced: tuple[str, ...] = ()  # The operators that the user's functions stood in for.


class Adapter(abc.ABC):
    """One model. Its outputs are named, and their nesting is noted, by `run`."""

    framework: str
    _exporter: str
    parameters: Parameters
    notes: tuple[str, ...] = ()
    metadata: tuple[tuple[str, str], ...] = ()  # As its makers' own export would store it.
    device = "CPU"  # Where the last run really was.
    _output_names: tuple[str, ...] = ()  # Where the model has names of its own.
    _output_tree: trees.Tree | None = None
    _idle_state: list[str] | None = None  # Known after the first call.
    _carrier = Carrier()
    _held: Mapping[str, str] = MappingProxyType({})  # By input, the carrier's name for it.
    _new_state: Mapping[str, Any] = MappingProxyType({})  # What the last call left, likewise.
    _uncarried: str | None = None  # Why its state is refused.

    def describe(self) -> tuple[str, Parameters, tuple[str, ...]]:
        return self.framework, self.parameters, self.notes

    def stated(self) -> dict[str, str]:
        return dict(self.metadata)

    def software(self) -> str:
        """Hash the states of all code that is loaded, so that an upgrade or an edit shows."""
        files = {
            getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values())
        }
        states = sorted((file, state_of(Path(file))) for file in files if isinstance(file, str))
        return hashlib.sha256(repr(states).encode()).hexdigest()

    def use_equivalents(self, functions: Mapping[str, Callable[..., Any] | None]) -> None:  # noqa: B027
        """Take the user's functions for their own operators. None stands for an ONNX function."""

    def use_cache(self, wanted: bool) -> None:
        """From now on, take and give a key-value cache as tensors, or stop doing so."""
        if wanted:
            raise InputError("It takes no Cache of transformers.")

    def unchecked_operators(self) -> dict[str, str]:
        """Say why each of those operators failed, if its function served in the reference."""
        return {}

    def speed_up(self, device: int | str | None) -> None:
        """Run as users would from now on: on "cpu", on this GPU, or on the first if any."""
        gpus = [] if isinstance(device, str) else self._gpu_names()
        gpu = device if isinstance(device, int) else 0 if gpus else None
        if gpu is not None and not 0 <= gpu < len(gpus):
            raise UnavailableError(f"{self.framework} cannot use GPU {gpu}. Choose --device cpu.")
        self.device = "CPU" if gpu is None else gpus[gpu]
        self._idle_state = []  # Any model may be timed.
        self._move(gpu)

    @abc.abstractmethod
    def _gpu_names(self) -> list[str]: ...

    @abc.abstractmethod
    def _move(self, gpu: int | None) -> None: ...

    @abc.abstractmethod
    def _forward(self, inputs: Arrays) -> Any:
        """Return the framework's own tensors, nested as the model gives them."""

    def _to_numpy(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor)

    def _state(self) -> State:
        return State()

    def find_state(self, inputs: dict[str, tuple[Shape, str]]) -> list[StateInput]:
        """Try calls of these shapes and types, and describe the inputs that are state.

        From now on, what the model holds is further inputs, after those that it writes into.
        """
        for most in (1, 0):  # A table may have only one row.
            calls, state = trial_calls(inputs, most), self._state()
            try:
                self._use(find_carrier(self._run, self._try_carrier, calls, state), inputs)
                return [*self._fed_inputs(calls), *self._held_inputs(calls[0])]
            except Uncarried as refusal:  # The model may yet be timed.
                self._uncarried = str(refusal)
                break
            except Exception:  # Later calls say what is wrong, if it is not these inputs.
                self._use(Carrier(), ())
            finally:
                state.restore()
        return []

    def _use(self, carrier: Carrier, taken: Collection[str]) -> None:
        self._carrier, self._held = carrier, (held := dict[str, str]())
        for name in carrier.start:
            held[_free(PREFIX + name, {*taken, *held})] = name

    def _try_carrier(
        self, carrier: Carrier, inputs: Arrays, state: Arrays
    ) -> tuple[Arrays, Arrays]:
        self._use(carrier, inputs)
        try:
            outputs = self._run(inputs | {name: state[own] for name, own in self._held.items()})
        finally:
            self._use(Carrier(), ())
        names = list(outputs)[-len(state) :]
        return outputs, dict(zip(state, map(outputs.pop, names), strict=True))

    def _held_inputs(self, inputs: Arrays) -> list[StateInput]:
        outputs = list(self._run(inputs))[-len(self._held) :] if self._held else []
        pairs = zip(self._held.items(), outputs, strict=True)
        return [held_input(name, output, self._carrier.start[own]) for (name, own), output in pairs]

    def _fed_inputs(self, calls: list[Arrays]) -> list[StateInput]:
        if not (written := self.written()):
            return []
        fed, first = fed_inputs(self._run, written, calls), calls[0]
        own = {leaf.get("name") for _, leaf in trees.leaves(self._output_tree or {})}
        return [
            StateInput(n, first[n].dtype.name, first[n].shape, Carry(out, returned=out in own))
            for n, out in fed.items()
        ]

    @contextlib.contextmanager
    def _holding(self, model: Any, tensors: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Give the model its state from a call's tensors, and yield the others."""
        state = {own: tensors[name] for name, own in self._held.items() if name in tensors}
        with (self._carrier if state else Carrier()).holding(model, state) as self._new_state:
            yield {name: each for name, each in tensors.items() if name not in self._held}

    def _state_outputs(self, taken: Collection[str]) -> dict[str, Any]:
        outputs = {}
        for name, own in self._held.items():
            new, start = self._new_state.get(own), self._carrier.start[own]
            if new is None or tuple(new.shape) != start.shape:
                now = "no tensor" if new is None else f"of shape {tuple(new.shape)}"
                raise InputError(
                    f"The model's state {own!r} starts with the shape {start.shape}, and is then "
                    f"{now}. State keeps one shape. Give the axes that it follows one size, or "
                    "make it an argument and return its new value."
                )
            outputs[_free(f"{name}_output", taken)] = new
        return outputs

    def run(self, inputs: Arrays) -> Arrays:
        """The first call also tests that the model remembers nothing else of earlier ones."""
        if self._idle_state is None:
            if self._uncarried:
                raise InputError(self._uncarried)
            inputs = self._with_start(inputs)
            outputs, self._idle_state = first_call(self._run, inputs, self._state())
            return outputs
        return self._run(inputs)

    def idle_state(self) -> list[str]:
        """Name what keeps something of the last call, though no result was seen to read it."""
        return self._idle_state or []

    def _with_start(self, inputs: Arrays) -> Arrays:
        start = self._carrier.start
        return inputs | {name: start[own] for name, own in self._held.items() if name not in inputs}

    def written(self) -> dict[str, str]:
        """Return, for each input that the model writes into, the output of its new value."""
        return {}

    def _written_inputs(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Return, as further outputs, the inputs that the last call wrote into."""
        return {}

    def _run(self, inputs: Arrays) -> Arrays:
        own_names = iter(self._output_names)

        def name(route: trees.Route, _: Any) -> str:
            label = trees.dotted(route)
            if not route or isinstance(route[0], int):
                label = next(own_names, f"output_{label}".rstrip("_"))
            return f"{label}_output" if label in inputs else label

        self._output_tree, tensors = trees.flatten(self._forward(self._with_start(inputs)), name)
        if not tensors:
            raise InputError("The model returns no tensor. Check what its forward method returns.")
        tensors |= self._written_inputs(tensors)
        tensors |= self._state_outputs({*tensors, *inputs})
        return {label: self._to_numpy(tensor) for label, tensor in tensors.items()}

    def reference(self, inputs: Arrays) -> Arrays:
        """Run as exactly as `run` does, but wherever that is quickest. `rest` ends it."""
        return self.run(inputs)

    def rest(self) -> None:  # noqa: B027
        """Free what `reference` took."""

    def ran_on(self) -> str:
        return f"{self.framework}, {self.device}"

    def latency(self, inputs: Arrays, seconds: float) -> Latency:
        # Results are fetched to the host, which also waits for the device.
        return time_calls(lambda: self.run(inputs), seconds)

    def brief_ms(self, inputs: Arrays) -> float:
        return brief_ms(lambda: self.run(inputs))

    def structure(self) -> dict[str, Any] | None:
        """Say how the model is called, and what it returns, for a stand-in to imitate."""
        return None

    def _weights(self) -> Iterable[np.ndarray]:
        return ()

    def digest(self) -> str:
        """Hash the weights, for a model that no file fixes."""
        digest = hashlib.sha256()
        for array in self._weights():
            digest.update(str(array.shape).encode() + array.tobytes())
        return digest.hexdigest()

    def exporters(self, opset: int | None) -> list[str]:
        """List those that can take this model, best first."""
        return [self._exporter]

    @abc.abstractmethod
    def export(self, job: ExportJob) -> Conversion: ...

    def doubtful_shapes(self, bounds: Bounds) -> list[list[tuple[int, ...]]]:
        """List input shapes that the last export may have got wrong."""
        return []

    def steps(self, inputs: Arrays) -> list[Step]:
        """Record what each layer took and gave, in order, where that can be seen."""
        return []


def _free(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


_PACKAGES = {
    "torch": "torch",
    "safetensors": "safetensors",
    "transformers": "transformers",
    "sentence_transformers": "sentence-transformers",
    "diffusers": "diffusers",
    "timm": "timm",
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
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name:
            raise missing(module, error) from error
        raise UnavailableError(
            f"This model needs {module}, which is installed but cannot be imported. "
            f"{summary(error)} Check that its packages fit together: {sys.executable} -m pip check"
        ) from error


def summary(error: BaseException) -> str:
    """Say what happened. Frameworks wrap the innermost error in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).partition("Exception raised from")[0]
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
        if (name := error.name) is None:  # A library that imports lazily has met another error.
            raise UnavailableError(
                f"'{what}' cannot be loaded. {summary(error)} Check that its packages fit together."
            ) from error
        if name.partition(".")[0] in _PACKAGES:
            raise missing(name, error) from error
        raise UnavailableError(
            f"'{what}' needs the module {name!r}. Install it, or run trtsmith in the folder that "
            "holds it."
        ) from error
    except Exception as error:
        raise InputError(f"'{what}' cannot be loaded. {summary(error)} {advice}") from error
