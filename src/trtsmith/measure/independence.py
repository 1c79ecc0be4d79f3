"""Whether the samples of a batch affect each other. Only if not may a long batch be split."""

import numpy as np

from trtsmith.errors import TrtsmithError
from trtsmith.measure.compare import compare
from trtsmith.measure.suite import Suite
from trtsmith.runtime.runner import Runner
from trtsmith.shapes import batch_size, batched_inputs

_ROUNDING = 1e-4


def samples_are_independent(source: Runner, suite: Suite) -> bool:
    """True if each sample's result follows it when the batch is reordered, refilled or shrunk."""
    for case in sorted(suite.cases, key=lambda case: case.size):
        size = batch_size(suite.profiles, case.shapes)
        names = batched_inputs(suite.profiles) or [
            name for name, shape in case.shapes.items() if shape[:1] == (size,)
        ]
        if size < 2 or all((case.inputs[name] == case.inputs[name][:1]).all() for name in names):
            continue
        if any(array.shape[:1] != (size,) for array in case.reference.values()):
            return False
        rows = np.arange(size)
        trials = [np.roll(rows, 1), np.zeros_like(rows)]
        if source.profiles[0][names[0]][0].min < size:
            trials.append(rows[1:])
        for picked in trials:
            try:
                outputs = source(case.inputs | {name: case.inputs[name][picked] for name in names})
            except TrtsmithError:
                return False
            for name, reference in case.reference.items():
                if not compare(name, outputs[name], reference[picked], _ROUNDING).passed:
                    return False
        return True
    return False
