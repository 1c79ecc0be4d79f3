"""A PyTorch, Paddle or TensorFlow model as a source."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from trtsmith.core.arrays import Arrays, conform_all, describe_arrays
from trtsmith.core.files import Snapshot, scratch_folder, sha256
from trtsmith.core.shapes import Profile, Shapes, any_size, bounds, choose_profile, fixed_axes
from trtsmith.core.state import PREFIX, start_of
from trtsmith.core.tensors import PAST, StateInput, TensorSpec, defaults_of, held, state_of
from trtsmith.core.timing import Latency
from trtsmith.errors import BuildError, ExecutionError, InputError, UnavailableError
from trtsmith.formats.options.groups import ModelOptions
from trtsmith.formats.records import Repair
from trtsmith.frontends.frameworks.adapter import Axes, ExportJob, Parameters
from trtsmith.frontends.frameworks.fingerprints import Step
from trtsmith.frontends.frameworks.host import FrameworkError
from trtsmith.frontends.frameworks.libraries.pretrained import SavedModel
from trtsmith.frontends.frameworks.opening import Origin
from trtsmith.frontends.sources import optional_inputs as optional
from trtsmith.frontends.sources.detect import files_of
from trtsmith.frontends.sources.equivalents import torch_functions
from trtsmith.frontends.sources.exported import adopt
from trtsmith.frontends.sources.hosting import Host
from trtsmith.frontends.sources.signature import Clues, infer_inputs, tied, under_peer_names
from trtsmith.frontends.sources.source import Source, SourceGraph
from trtsmith.frontends.sources.state_inputs import (
    side_effects,
    state_advice,
    state_notes,
    trial_shapes,
)
from trtsmith.graph.describe import OPTIONAL_INPUTS, STATE, StoredDefaults, StoredState
from trtsmith.graph.io import read_model
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.noise import Noise

log = logging.getLogger(__name__)

DECOMPOSITION = "decomposition"


def live_name(model: Any) -> str:
    return f"<{type(model).__name__}>"


class FrameworkSource(Source):
    _unloaded_as: str | None = None  # The hash that it had then.

    def __init__(self, model: Any, spec: ModelOptions, clues: Clues) -> None:
        """Load an `Origin`, or take a live object."""
        if isinstance(model, Origin):
            self.files = files_of(model)
            path = os.path.abspath(model.path) if os.path.exists(model.path) else model.path
            self.name = f"{path}:{model.name}" if model.name else path
        else:
            self.name = live_name(model)
        described = model.inputs if isinstance(model, SavedModel) else {}
        self._is_mapped = isinstance(model, SavedModel)
        self._usual = {name: each.axes for name, each in described.items()}
        self._files_suffice = isinstance(model, Origin) and model.name is None
        # The user's own code may read anything, and an example may hold constants.
        code = spec.allow_pickle or spec.trust_remote_code or spec.operators
        self.is_self_contained = self._files_suffice and not code and spec.example_inputs is None
        self._snapshot, self._of_files = Snapshot(self.files), sha256(self.files)
        log.info("Loading the model")
        functions = torch_functions(spec.operators or {})
        example, shows_cache = optional.split_example(spec.example_inputs)
        with contextlib.ExitStack() as stack:
            try:
                self._host = Host(model, example, spec.python, functions, self._snapshot)
            except FrameworkError as failure:
                raise InputError(f"'{self.name}' cannot be loaded. {failure}") from failure
            stack.callback(self._host.close)
            self._folder, self._opset = stack.enter_context(scratch_folder()), spec.opset
            self.framework, declared, self.notes = self._host.call("describe")
            self._peer_outputs = clues.peer_outputs
            self._choose_inputs(declared, spec, clues, shows_cache)
            self.exporters = self._host.call("exporters", spec.opset)
            self.metadata = self._host.call("stated")
            self.software = self._host.call("software") if self.is_self_contained else None
            self._cleanup = stack.pop_all()

    def _choose_inputs(
        self, declared: Parameters, spec: ModelOptions, clues: Clues, shows_cache: bool
    ) -> None:
        """Take the inputs that the user asked for, and add a padding mask, a cache and state."""
        clues = clues.without(PREFIX, declared)
        of_parameters = clues.without(f"{PAST}.", declared)
        declared, self._own_names = under_peer_names(declared, of_parameters)
        inputs = tied(infer_inputs(declared, of_parameters), self._usual)
        inputs, state = self._find_state(inputs, spec, clues)
        run = functools.partial(self.call, "run")
        inputs = optional.with_mask(run, declared, inputs, spec, of_parameters)
        self.inputs = inputs
        asked = shows_cache or bool(spec.past_tokens) or of_parameters != clues
        if spec.past_tokens != 0 and (asked or (declared.generates and not clues.peers)):
            try:
                self._host.use_cache(True)
                self.inputs += optional.cache_inputs(run, declared, inputs, spec, clues)
            except (InputError, FrameworkError) as failure:
                why = f"The model's key-value cache cannot become inputs and outputs. {failure}"
                if asked:
                    raise InputError(f"{why} Build without it: --past-tokens 0.") from failure
                self._host.use_cache(False)
                self.notes = (*self.notes, f"{why} The engine has none.")
        if str(self.framework).startswith("PyTorch"):
            self.notes = (*self.notes, *optional.notes_on(declared, self.inputs, self._own_names))
        self._fewer_inputs = optional.how_to_drop(self.inputs)
        self.inputs = (*optional.with_step_mask(self.inputs), *state)
        self.notes = (*self.notes, *state_notes(state))

    def _find_state(
        self, inputs: tuple[TensorSpec, ...], spec: ModelOptions, clues: Clues
    ) -> tuple[tuple[TensorSpec, ...], list[StateInput]]:
        """Mark the inputs that are state, and return them with those for the model's own.

        State that this misses is refused at the first call. A library's saved model has none.
        """
        shapes = trial_shapes(inputs, clues.shapes or clues.peer_ranges, spec.batch)
        found, own = (
            list[StateInput](),
            {s.name: self._own_names.get(s.name, s.name) for s in inputs},
        )
        if shapes and not self._is_mapped:
            with contextlib.suppress(FrameworkError):
                found = self._host.find_state(
                    {own[s.name]: (shapes[s.name], s.dtype) for s in inputs}
                )
        fed = state_of(found)
        marked = (
            StateInput(s.name, s.dtype, s.shape, fed[own[s.name]]) if own[s.name] in fed else s
            for s in inputs
        )
        return tuple(marked), held(found)

    @functools.cached_property
    def sha256(self) -> str:
        return self._present_hash()

    def _present_hash(self) -> str:
        if self._files_suffice:
            return self._of_files
        both = f"{self._of_files} {self._host.call('digest')}"
        return hashlib.sha256(both.encode()).hexdigest()

    def require_unchanged(self) -> None:
        """Libraries map a saved folder's weights. Any other file was read whole at the start."""
        if self._is_mapped:
            self._snapshot.require_unchanged()

    def speed_up(self, device: int | str | None) -> None:
        """Run as users would from now on, and not as exactly as possible: for timing alone."""
        self._host.call("speed_up", device)

    def brief_ms(self, inputs: Arrays, gpu: int | None) -> tuple[float, str]:
        try:
            try:
                self.speed_up(gpu)
            except UnavailableError:  # The result says where it ran.
                self.speed_up("cpu")
            return self.call("brief_ms", inputs), self._host.call("ran_on")
        except FrameworkError as failure:
            raise ExecutionError(f"{self.framework} cannot run the model. {failure}") from failure

    def runner(self) -> "FrameworkRunner":
        if self._unloaded_as and self._unloaded_as != self._present_hash():
            raise InputError(
                f"'{self.name}' was unloaded to free memory, and has other weights now that it is "
                "loaded again. Let it give the same weights each time."
            )
        return FrameworkRunner(self)

    def call(self, method: str, inputs: Arrays, *more: Any) -> Any:
        return self._host.call(method, self._as_its_own(inputs), *more)

    def _as_its_own(self, by_input: Mapping[str, Any]) -> dict[str, Any]:
        return {self._own_names.get(name, name): each for name, each in by_input.items()}

    def run(self, method: str, inputs: Arrays) -> tuple[Arrays, str]:
        """Return the outputs, and where they were computed."""
        outputs, theirs = self.call(method, inputs), self._peer_outputs
        if len(theirs) == len(outputs) and outputs.keys().isdisjoint(theirs):
            outputs = dict(zip(theirs, outputs.values(), strict=True))
        return outputs, self._host.call("ran_on")

    def rest(self) -> None:
        self._host.call("rest")

    def export(self, profiles: Sequence[Profile], exporter: str | None) -> SourceGraph:
        axes = fixed_axes(profiles)
        example, outputs = self._example(profiles[0], axes)
        log.info("Exporting with %s", exporter)
        path = Path(tempfile.mkdtemp(dir=self._folder), "model.onnx")
        job = ExportJob(example, axes, str(exporter), self._opset, str(path))
        try:
            own = replace(job, example=self._as_its_own(example), axes=self._as_its_own(axes))
            conversion = self._host.call("export", own)
            self._host.convert(conversion, job.path)
            model = read_model(path)
        except (FrameworkError, InputError, BuildError) as failure:
            message = f"{exporter} cannot export the model. {failure}{self._fewer_inputs}"
            raise BuildError(message) from failure
        adopt(model, job, conversion.inputs, self.inputs, outputs)
        if defaults := defaults_of(self.inputs):
            model.metadata_props[OPTIONAL_INPUTS] = msgspec.json.encode(
                StoredDefaults(1, defaults)
            ).decode()
        if state := state_of(self.inputs):
            model.metadata_props[STATE] = msgspec.json.encode(StoredState(1, state)).decode()
        try:
            doubted = self._host.call("doubtful_shapes", [*map(bounds(profiles).get, example)])
        except FrameworkError as failure:
            raise BuildError(
                f"{exporter} may have traced sizes in, and its assumptions cannot be read. "
                f"{failure} Give each axis one size."
            ) from failure
        doubtful = [self._tied(dict(zip(example, each, strict=True)), example) for each in doubted]
        structure = self._host.call("structure")
        repairs = [Repair(DECOMPOSITION, words) for words in conversion.decompositions]
        repairs += side_effects(self.inputs, *map(self._host.call, ("written", "idle_state")))
        return SourceGraph(model, tuple(repairs), doubtful, structure, conversion.replaced)

    def _tied(self, shapes: Shapes, example: Arrays) -> Shapes:
        """Change alike all axes that share a name. An exporter doubts each on its own."""
        changed = {
            symbol: size
            for spec in self.inputs
            for symbol, size, usual in zip(
                spec.shape, shapes[spec.name], example[spec.name].shape, strict=True
            )
            if isinstance(symbol, str) and size != usual
        }
        return {
            spec.name: tuple(map(changed.get, map(str, spec.shape), shapes[spec.name]))
            for spec in self.inputs
        }

    def _example(self, profile: Profile, axes: Axes) -> tuple[Arrays, list[str]]:
        """Return inputs to trace, and the outputs' names. Exporters fix an axis of size 0 or 1."""
        shapes = {
            name: tuple(
                axis.opt if size is not None else max(axis.opt, 2)
                for axis, size in zip(ranges, axes[name], strict=True)
            )
            for name, ranges in profile.items()
        }
        noise, runner = Noise(self.inputs).draw(shapes), FrameworkRunner(self, "run")

        for fill in (1, 0):  # With 1, masks hide nothing; but a table may have only one row.
            inputs = {
                n: a if a.dtype.kind == "f" else np.full_like(a, fill) for n, a in noise.items()
            } | start_of(self.inputs)
            try:
                return inputs, list(runner(inputs))
            except ExecutionError as error:
                failure = error
        raise InputError(str(failure)) from failure

    def steps(self, inputs: Arrays) -> list[Step]:
        try:
            return self.call("steps", inputs)
        except FrameworkError as failure:
            log.debug("The layers could not be watched: %s", failure)
            return []

    def unchecked_operators(self) -> dict[str, str]:
        return self._host.call("unchecked_operators")

    def unload(self) -> None:
        self._unloaded_as = self.sha256
        self._host.close()

    def close(self) -> None:
        self._cleanup.close()


class FrameworkRunner(Runner):
    precision = "fp32"

    def __init__(self, source: FrameworkSource, method: str = "reference") -> None:
        self._method = method
        self._source, self.device, self._files = source, str(source.framework), source.files
        self.inputs, self.outputs, self.profiles = source.inputs, (), (any_size(source.inputs),)

    def __call__(self, inputs: Any) -> Arrays:
        arrays = conform_all(self.inputs, inputs)
        choose_profile(self.profiles, {name: array.shape for name, array in arrays.items()})
        try:
            outputs, self.device = self._source.run(self._method, arrays)
        except FrameworkError as failure:
            raise ExecutionError(
                f"{self._source.framework} cannot run the model on {describe_arrays(arrays)}. "
                f"{failure} Check the shapes, and the types (--dtype NAME=int64)."
                f"{state_advice(self.inputs)}"
            ) from failure
        return outputs

    def _latency(self, inputs: Arrays, seconds: float) -> Latency:
        return self._source.call("latency", conform_all(self.inputs, inputs), seconds)

    def close(self) -> None:
        self._source.rest()
