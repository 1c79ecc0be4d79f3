"""Opens whatever the user gave as a model."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtsmith.core.progress import GRAPH_LIBRARIES, logging_at
from trtsmith.core.shapes import Profile, Range, batched_inputs
from trtsmith.core.values import parse_values
from trtsmith.errors import InputError
from trtsmith.formats.carried import carried_steps
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.groups import ModelOptions
from trtsmith.formats.planfile import is_plan
from trtsmith.formats.records import PixelInputs, Steps
from trtsmith.frontends.frameworks.opening import Origin, framework_of
from trtsmith.frontends.sources.detect import detect
from trtsmith.frontends.sources.framework import FrameworkSource
from trtsmith.frontends.sources.onnx_file import OnnxFile
from trtsmith.frontends.sources.own_operators import WithOwnOperators
from trtsmith.frontends.sources.pixel_inputs import WithPixelInputs
from trtsmith.frontends.sources.signature import Clues
from trtsmith.frontends.sources.source import Source
from trtsmith.frontends.sources.views import WithDynamicBatch, WithFrozenInputs
from trtsmith.frontends.sources.with_steps import with_steps
from trtsmith.passes.repairs import dynamic_batch
from trtsmith.passes.repairs.dynamic_batch import declared_batch, hidden_batch, leading_sizes
from trtsmith.runtime.onnxruntime.sessions import Unrunnable
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.dataset import Dataset

NO_PIXELS = PixelInputs()


def recognise(models: Sequence[Any], spec: ModelOptions) -> list[Any]:
    """Return for each the Path of an ONNX file or an engine, an `Origin`, or the live model."""
    found = []
    for model in models:
        if isinstance(model, str | os.PathLike):
            model = detect(model, spec.weights, spec.allow_pickle) or Path(model)
        elif not (isinstance(model, Origin) or framework_of(model)):
            raise InputError(
                f"A {type(model).__name__} is not a model. Give a path, a PyTorch module, a Paddle "
                "layer or a Keras model."
            )
        found.append(model)
    if spec.weights and not any(isinstance(each, Origin) and each.weights for each in found):
        raise InputError(
            "--weights goes with a factory, such as models.py:make_model, and this model has its "
            "own. Leave it out."
        )
    return found


def gather_clues(
    spec: ModelOptions, dataset: Dataset | None, peer: Runner | None, pixels: Sequence[str] = ()
) -> Clues:
    return Clues(
        spec.shapes or (),
        spec.batch is not None,
        spec.dtypes or {},
        dataset.first_arrays() if dataset else (),
        peer.inputs if peer else (),
        [output.name for output in peer.outputs] if peer else (),
        pixels,
        peer.profiles if peer and (peer.is_engine or peer._verified) else (),
    )


def recorded_batch(manifest: Manifest) -> Range | None:
    """Return the batch that an engine's build made dynamic. A mere range on axis 0 is none."""
    if all(repair.name != dynamic_batch.NAME for repair in manifest.repairs):
        return None
    profiles = manifest.profiles
    names = batched_inputs(profiles) or [name for name, axes in profiles[0].items() if axes]
    return profiles[0][names[0]][0]


def stated_batch(spec: ModelOptions, manifest: Manifest | None) -> Range | None:
    """Return the range of axis 0 if the user said that it is a batch, now or for the build."""
    return spec.batch or (recorded_batch(manifest) if manifest else None)


@contextlib.contextmanager
def open_source(
    model: Any,
    spec: ModelOptions,
    dataset: Dataset | None = None,
    pixels: PixelInputs = NO_PIXELS,
    peer: Runner | None = None,
    widen: bool = True,
) -> Iterator[Source]:
    """Open a model behind the inputs that the options ask for. It is compared with `peer`.

    Without `widen`, an ONNX file keeps its 16-bit floats, as another tool's build saw them.
    """
    source: Source
    (model,), batch = recognise([model], spec), stated_batch(spec, peer._manifest if peer else None)
    if not isinstance(model, Path):
        if spec.cut_at:
            raise InputError(
                "--cut-at names tensors of an ONNX file. Export the model, and cut that."
            )
        source = FrameworkSource(model, spec, gather_clues(spec, dataset, peer, pixels.names))
    elif is_plan(model):
        raise InputError(f"'{model}' is an engine. Give the model that it was built from.")
    elif spec.opset or spec.dtypes or spec.example_inputs is not None:
        raise InputError(
            f"'{model}' is an ONNX file, which has its own opset and types. Drop those options."
        )
    elif spec.leave_out or spec.past_tokens is not None:
        raise InputError(f"'{model}' is an ONNX file, with its own inputs. Drop those options.")
    else:
        source = OnnxFile(model, spec.cut_at, widen)
    # Importing Paddle sets the root logger to INFO, at which these log a line for each node.
    with contextlib.ExitStack() as stack:
        stack.callback(source.close)
        stack.enter_context(logging_at(logging.ERROR, *GRAPH_LIBRARIES))
        if spec.operators:
            source = WithOwnOperators(source, spec, stack)
        if frozen := parse_values(spec.values, source.inputs)[0]:
            source = WithFrozenInputs(source, frozen)
        if (
            batch
            and (traced := declared_batch(source.inputs))
            and batch != Range.fixed(traced.size)
        ):
            source = WithDynamicBatch(source, traced)
        elif not batch and not spec.shapes and peer and peer.is_engine:
            _refuse_other_batch(source, peer.profiles)
        yield WithPixelInputs(source, pixels) if pixels.names else source


@contextlib.contextmanager
def open_with_steps(
    model: Any, spec: ModelOptions, steps: Steps, widen: bool = True
) -> Iterator[Source]:
    """Open a model inside the steps that a result of it has."""
    names, batch = batched_inputs(steps.profiles), spec.batch
    leads = {axes[0] for axes in steps.profiles[0].values() if axes}
    if not batch and len(leads) == 1 and (names or steps.picture):
        (batch,) = leads
    spec = replace(spec, shapes=steps.profiles, batch=batch)
    with open_source(model, spec, widen=widen) as source:
        own = source if carried_steps(source.metadata) else untraced(source, steps.profiles, batch)
        yield with_steps(own, steps)


def _refuse_other_batch(source: Source, profiles: Sequence[Profile]) -> None:
    if (traced := declared_batch(source.inputs)) is None:
        return
    for name in traced.names:
        axes = profiles[0].get(name)
        if axes and axes[0] != Range.fixed(traced.size):
            raise InputError(
                f"The source fixes axis 0 of input {name!r} at {traced.size}, and the engine takes "
                f"{axes[0]}. If that axis is a batch, add --batch {axes[0]}."
            )


def untraced(source: Source, profiles: Sequence[Profile], batch: Range | None) -> Source:
    """Free a batch that an ONNX file calls dynamic, though one size is traced into its nodes.

    Only a stated `batch` says that axis 0 is one. It may as well be time.
    """
    model, freed = source.model, isinstance(source, WithDynamicBatch)
    if batch and model and not freed and batched_inputs(profiles) and leading_sizes(model):
        with contextlib.suppress(Unrunnable), source.runner() as runner:
            if traced := hidden_batch(model, runner, profiles):
                return WithDynamicBatch(source, traced)
    return source
