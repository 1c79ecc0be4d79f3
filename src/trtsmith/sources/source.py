"""What every source offers, and the base of the views that change how one is seen."""

import abc
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtsmith.core.arrays import Arrays, conform_all
from trtsmith.core.files import sha256
from trtsmith.core.records import to_json
from trtsmith.core.shapes import Profile, Shapes, any_size
from trtsmith.core.tensors import TensorSpec
from trtsmith.frameworks.fingerprints import Step
from trtsmith.repairs import Repair
from trtsmith.runtime.runner import Runner


class Source(abc.ABC):
    """Close it when done: a framework's model may live in a child process."""

    name: str
    inputs: tuple[TensorSpec, ...]
    files: Sequence[Path] = ()
    framework: str | None = None  # With its version. None for ONNX.
    exporters: Sequence[str | None] = (None,)  # The ways to a graph, best first.
    notes: Sequence[str] = ()
    repairs: Sequence[Repair] = ()  # Those in the last graph that it gave.
    doubtful: Sequence[Shapes] = ()  # Where that graph is most likely to be wrong.
    model: ir.Model | None = None  # The graph, if it is at hand with no export.

    @abc.abstractmethod
    def graph(self, profiles: Sequence[Profile], exporter: str | None) -> ir.Model: ...

    @abc.abstractmethod
    def runner(self) -> Runner:
        """The original, which everything is held to."""

    @functools.cached_property
    def sha256(self) -> str:
        return sha256(self.files)

    @property
    def identity(self) -> str:
        """A hash of all that decides the function."""
        return self.sha256

    def steps(self, inputs: Arrays) -> list[Step]:
        """What the framework's layers took and gave."""
        return []

    def structure(self) -> dict[str, Any] | None:
        """How a PyTorch module is called, and what it returns. It must have run."""
        return None

    def close(self) -> None:  # noqa: B027
        pass


def hash_with(digest: str, settings: Any) -> str:
    return hashlib.sha256(f"{digest} {to_json(settings)}".encode()).hexdigest()


class View(Source):
    """Another source behind other inputs. `settings` is all that decides how."""

    def __init__(self, inner: Source, inputs: Sequence[TensorSpec], settings: Any) -> None:
        self.inner, self.inputs, self._settings = inner, tuple(inputs), settings
        self.name, self.files, self.notes = inner.name, inner.files, inner.notes
        self.framework, self.exporters, self.model = inner.framework, inner.exporters, inner.model

    @functools.cached_property
    def sha256(self) -> str:
        return self.inner.sha256

    @property
    def identity(self) -> str:
        return hash_with(self.inner.identity, self._settings)

    def inner_graph(self, profiles: Sequence[Profile], exporter: str | None) -> ir.Model:
        graph = self.inner.graph(profiles, exporter)
        self.repairs, self.doubtful = (
            self.inner.repairs,
            list(map(self.outer_shapes, self.inner.doubtful)),
        )
        return graph

    def outer_shapes(self, shapes: Shapes) -> Shapes:
        return {spec.name: shapes[spec.name] for spec in self.inputs}

    def inner_inputs(self, inputs: Arrays) -> Arrays:
        return inputs

    def run(self, inner: Runner, inputs: Arrays) -> Arrays:
        return inner(self.inner_inputs(inputs))

    def runner(self) -> Runner:
        return _ViewRunner(self, self.inner.runner())

    def steps(self, inputs: Arrays) -> list[Step]:
        return self.inner.steps(self.inner_inputs(inputs))

    def structure(self) -> dict[str, Any] | None:
        return self.inner.structure()

    def close(self) -> None:
        self.inner.close()


class _ViewRunner(Runner):
    def __init__(self, view: View, inner: Runner) -> None:
        self._view, self._inner = view, inner
        self.inputs, self.outputs = view.inputs, inner.outputs
        self.profiles, self.precision = (any_size(view.inputs),), inner.precision
        self.device = inner.device

    def __call__(self, inputs: Any) -> Arrays:
        outputs = self._view.run(self._inner, conform_all(self.inputs, inputs))
        self.device = self._inner.device
        return outputs

    def close(self) -> None:
        self._inner.close()
