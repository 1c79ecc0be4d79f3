"""Whether the samples of a batch affect each other. Only if not may a long batch be split."""

import numpy as np

from trtsmith.core.shapes import batch_size, batched_inputs
from trtsmith.errors import TrtsmithError
from trtsmith.runtime.runner import Runner
from trtsmith.verification.compare import compare
from trtsmith.verification.reference import Case, Reference

_ROUNDING = 1e-4
_LOUD = np.float32(1000)


def samples_are_independent(source: Runner, recorded: Reference) -> bool:
    """Tell whether each sample's result follows it in a reordered, refilled or shrunk batch."""
    for case in sorted(recorded.cases, key=lambda case: case.size):
        size = batch_size(recorded.profiles, case.shapes)
        names = batched_inputs(recorded.profiles) or [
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
        return _ignores_loud_neighbours(source, case, names)
    return False


def _ignores_loud_neighbours(source: Runner, case: Case, names: list[str]) -> bool:
    """Try large values too, as a clamp can hide what the samples of a batch share."""
    floats = {name: case.inputs[name] for name in names if case.inputs[name].dtype == np.float32}
    loud = {name: np.concatenate([a[:1], a[1:] * _LOUD]) for name, a in floats.items()}
    try:
        outputs = source(case.inputs | loud)
    except TrtsmithError:  # It takes no such values.
        return True
    return all(
        compare(n, outputs[n][:1], r[:1], _ROUNDING).passed for n, r in case.reference.items()
    )
