"""Judges made-up outputs against a real source, as `verify` judges a candidate's."""

import contextlib
from dataclasses import replace

import numpy as np

from trtsmith.formats.options.commands import VerifySpec
from trtsmith.frontends.sources.opening import open_source
from trtsmith.graph.tidy import tidy
from trtsmith.prepare.reference import record_reference
from trtsmith.prepare.samples import judging_samples, open_data
from trtsmith.runtime.onnxruntime.runner import open_onnx
from trtsmith.runtime.runner import Runner
from trtsmith.verification.shared_ranges import shared_profiles


class Spoilt(Runner):
    """Runs a model, and lets `spoil(inputs, outputs)` change the outputs in place."""

    def __init__(self, runner, spoil):
        self._runner, self._spoil, self.device = runner, spoil, "a test"

    def __call__(self, inputs):
        outputs = {name: np.array(array) for name, array in self._runner(inputs).items()}
        self._spoil(inputs, outputs)
        return outputs

    def close(self):
        pass


def recorded(path, precision="fp16", **options):
    spec, runner = VerifySpec(**options), open_onnx(path, "cpu")
    data = open_data(spec, spec)
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(open_source(path, spec, data.inputs))
        profiles = shared_profiles(source.inputs, [runner], spec, data.inputs)
        graph = tidy(source.export(profiles, None).model, profiles)
        samples = judging_samples(data, source, profiles, spec)
        reference = record_reference(source, profiles, samples, spec, graph, runner.outputs)
    return reference.judged_by(replace(reference.outputs.criteria, precision=precision))


def judged(path, spoil, same_weights=False, **options):
    """Return the verification of the model's own outputs once spoilt, at FP16's default."""
    reference = recorded(path, **options)
    reference = reference.judged_by(replace(reference.outputs.criteria, same_weights=same_weights))
    return reference.check(Spoilt(open_onnx(path, "cpu"), spoil), 1e-2)
