"""A PyTorch, Paddle or TensorFlow model as a source."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays, conform_all, describe_arrays
from trtsmith.core.files import scratch_folder, sha256
from trtsmith.core.shapes import Profile, any_size, choose_profile
from trtsmith.core.timing import Latency
from trtsmith.data.noise import Noise
from trtsmith.errors import BuildError, ExecutionError, InputError
from trtsmith.frameworks.fingerprints import Step
from trtsmith.frameworks.host import Failure
from trtsmith.frameworks.opening import Origin
from trtsmith.graph.io import read_model
from trtsmith.runtime.runner import Runner
from trtsmith.sources.detect import files_of
from trtsmith.sources.exported import adopt
from trtsmith.sources.hosting import Host
from trtsmith.sources.signature import Clues, infer_inputs, under_peer_names
from trtsmith.sources.source import Source, SourceGraph
from trtsmith.spec.groups import ModelOptions

log = logging.getLogger(__name__)


def live_name(model: Any) -> str:
    return f"<{type(model).__name__}>"


class FrameworkSource(Source):
    def __init__(self, model: Any, spec: ModelOptions, clues: Clues) -> None:
        """Load an `Origin`, or take a live object."""
        if isinstance(model, Origin):
            self.files = files_of(model)
            path = os.path.abspath(model.path) if os.path.exists(model.path) else model.path
            self.name = f"{path}:{model.name}" if model.name else path
        else:
            self.name = live_name(model)
        log.info("Loading the model")
        with contextlib.ExitStack() as stack:
            try:
                self._host = Host(model, spec.example_inputs, spec.python)
            except Failure as failure:
                raise InputError(f"'{self.name}' cannot be loaded. {failure}") from failure
            stack.callback(self._host.close)
            self._folder, self._opset = stack.enter_context(scratch_folder()), spec.opset
            description, self._own_names = under_peer_names(self._host.call("describe"), clues)
            self._peer_outputs = clues.peer_outputs
            self.framework, self.notes = description.framework, description.notes
            self.inputs = infer_inputs(description, clues)
            self.exporters = self._host.call("exporters", spec.opset)
            self._files_suffice = isinstance(model, Origin) and model.name is None
            self._cleanup = stack.pop_all()

    @functools.cached_property
    def sha256(self) -> str:
        if self._files_suffice:
            return sha256(self.files)
        return hashlib.sha256(
            f"{sha256(self.files)} {self._host.call('digest')}".encode()
        ).hexdigest()

    def runner(self) -> "FrameworkRunner":
        return FrameworkRunner(self)

    def call(self, method: str, inputs: Arrays, *more: Any) -> Any:
        own = {self._own_names.get(name, name): array for name, array in inputs.items()}
        return self._host.call(method, own, *more)

    def run(self, inputs: Arrays) -> tuple[Arrays, str]:
        """Return the outputs, and where they were computed."""
        outputs, theirs = self.call("run", inputs), self._peer_outputs
        if len(theirs) == len(outputs) and outputs.keys().isdisjoint(theirs):
            outputs = dict(zip(theirs, outputs.values(), strict=True))
        return outputs, self._host.call("ran_on")

    def export(self, profiles: Sequence[Profile], exporter: str | None) -> SourceGraph:
        axes = {
            name: tuple(
                axis.min if all({*p[name][i]} == {axis.min} for p in profiles) else None
                for i, axis in enumerate(ranges)
            )
            for name, ranges in profiles[0].items()
        }
        example, outputs = self._example(profiles, axes)
        log.info("Exporting with %s", exporter)
        path = Path(tempfile.mkdtemp(dir=self._folder), "model.onnx")
        try:
            export = self._host.call("export", exporter, example, axes, self._opset, str(path))
            self._host.convert(export, str(path))
            model = read_model(path)
        except (Failure, InputError, BuildError) as failure:
            raise BuildError(f"{exporter} cannot export the model. {failure}") from failure
        adopt(model, str(exporter), export.inputs, self.inputs, axes, outputs, self._opset)
        bounds = [
            [
                (min(a.min for a in each), max(a.max for a in each))
                for each in zip(*(p[name] for p in profiles), strict=True)
            ]
            for name in example
        ]
        try:
            doubted = self._host.call("doubtful_shapes", bounds)
        except Failure as failure:
            log.warning("The export's assumptions about sizes cannot be read. %s", failure)
            doubted = []
        doubtful = [dict(zip(example, shapes, strict=True)) for shapes in doubted]
        return SourceGraph(model, (), doubtful, self._host.call("structure"))

    def _example(self, profiles: Sequence[Profile], axes: Any) -> tuple[Arrays, list[str]]:
        """Return inputs to trace, and the outputs' names. Exporters fix an axis of size 0 or 1."""
        shapes = {
            name: tuple(
                axis.opt if size is not None else max(axis.opt, 2)
                for axis, size in zip(ranges, axes[name], strict=True)
            )
            for name, ranges in profiles[0].items()
        }
        noise, runner = Noise(self.inputs).draw(shapes), self.runner()

        def attempt(fill: int) -> tuple[Arrays, list[str]]:
            inputs = {
                n: a if a.dtype.kind == "f" else np.full_like(a, fill) for n, a in noise.items()
            }
            return inputs, list(runner(inputs))

        with contextlib.suppress(ExecutionError):
            return attempt(1)  # Masks then hide nothing, but a table may have only one row.
        try:
            return attempt(0)
        except ExecutionError as error:
            raise InputError(str(error)) from error

    def steps(self, inputs: Arrays) -> list[Step]:
        try:
            return self.call("steps", inputs)
        except Failure as failure:
            log.debug("The layers could not be watched: %s", failure)
            return []

    def close(self) -> None:
        self._cleanup.close()


class TimedFrameworkSource(FrameworkSource):
    """Runs the model as users would, and not as exactly as possible. So it is no reference."""

    def __init__(
        self, model: Any, spec: ModelOptions, clues: Clues, device: int | str | None
    ) -> None:
        super().__init__(model, spec, clues)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._host.call(*(("use_cpu",) if device == "cpu" else ("use_gpu", device)))
            on_failure.pop_all()


class FrameworkRunner(Runner):
    precision = "fp32"

    def __init__(self, source: FrameworkSource) -> None:
        self._source, self.device = source, str(source.framework)
        self.inputs, self.outputs, self.profiles = source.inputs, (), (any_size(source.inputs),)

    def __call__(self, inputs: Any) -> Arrays:
        arrays = conform_all(self.inputs, inputs)
        choose_profile(self.profiles, {name: array.shape for name, array in arrays.items()})
        try:
            outputs, self.device = self._source.run(arrays)
        except Failure as failure:
            raise ExecutionError(
                f"{self._source.framework} cannot run the model on {describe_arrays(arrays)}. "
                f"{failure} Check the shapes, and the types (--dtype NAME=int64)."
            ) from failure
        return outputs

    def _latency(self, inputs: Arrays, seconds: float) -> Latency:
        return self._source.call("latency", conform_all(self.inputs, inputs), seconds)

    def close(self) -> None:
        """The source holds the model."""
