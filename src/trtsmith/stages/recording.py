"""Records the reference: what the source gives, or what the user saved."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from trtsmith.core.shapes import Profile, Shapes
from trtsmith.core.tensors import TensorSpec
from trtsmith.core.values import value_ranges
from trtsmith.data.noise import Noise
from trtsmith.data.saved import read_saved
from trtsmith.errors import InputError
from trtsmith.graph.describe import random_outputs
from trtsmith.sources.source import Source
from trtsmith.spec.groups import Judging
from trtsmith.stages.sampling import Samples
from trtsmith.verification.independence import samples_are_independent
from trtsmith.verification.recorder import Recorder, from_saved
from trtsmith.verification.reference import Reference


def record_reference(
    source: Source,
    profiles: Sequence[Profile],
    samples: Samples,
    spec: Judging,
    graph: ir.Model | None,
    outputs: Sequence[TensorSpec],
    doubtful: Sequence[Shapes] = (),
) -> Reference:
    """Record it. A `graph` of the source bounds the noise's indices, and shows what is random."""
    random, data = random_outputs(graph) if graph else {}, samples.data
    if random and not spec.allow_random:
        name, node = next(iter(random.items()))
        raise InputError(
            f"Output {name!r} depends on random numbers from node {node.name!r} "
            f"({node.op_type}), so it cannot be verified. Make them an input of the model, "
            "or accept a check of its shape alone with --allow-random."
        )
    if data.outputs:
        specs = source.inputs, outputs
        saved = read_saved(data.inputs, data.outputs, specs, profiles, spec.max_samples)
        reference = from_saved(saved, profiles)
    else:
        inputs = samples.judging or Noise(source.inputs, graph)
        with source.runner() as runner:
            recorder = Recorder(runner, profiles, inputs, value_ranges(spec.values, source.inputs))
            reference = recorder.record(spec.batches, doubtful)
            independent = samples_are_independent(runner, reference)
        reference = replace(reference, independent_samples=independent)
    return replace(reference, metrics=spec.metrics or {}, random_outputs=tuple(random))
