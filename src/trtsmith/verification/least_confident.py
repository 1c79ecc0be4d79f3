"""Runs one sample at every place of each shape, to show that the result is steady.

Of probabilities it takes the least confident, as a sure one hides a fault.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trtsmith.verification.cases import CLOSE_CALLS, ORDERS, Call, Case, first_of_each_shape
from trtsmith.verification.output_facts import OutputFacts


def close_calls(cases: Sequence[Case], facts: Mapping[str, OutputFacts]) -> Iterator[Case]:
    """Yield one more case for each shape. The samples must be independent."""
    calls = dict.fromkeys(part for case in cases for part in case.parts)
    names = [name for name in facts if all(_are_shares(call.outputs[name]) for call in calls)]
    axes, doubts = (
        {name: each.axis for name, each in facts.items()},
        dict[tuple, dict[Call, float]](),
    )
    for call in calls:
        size = tuple(array.shape[1:] for array in call.inputs.values())
        for row in range(len(next(iter(call.inputs.values())))):
            sample = call.row(row, axes)
            doubts.setdefault(size, {})[sample] = sum(_doubt(sample.outputs[n]) for n in names)
    for case in first_of_each_shape([each for each in cases if each.label != ORDERS]):
        shapes = list(case.shapes.values())
        samples = doubts.get(tuple(shape[1:] for shape in shapes), {})
        repeats = len(set(case.parts)) < len(case.parts)
        if samples and shapes[0][0] and (names or (shapes[0][0] > 1 and not repeats)):
            closest = max(samples, key=samples.__getitem__)
            yield Case(CLOSE_CALLS, [closest] * shapes[0][0], for_engines=True)


def _are_shares(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and 0 <= array.min(initial=0) <= array.max(initial=0) <= 1


def _doubt(shares: np.ndarray) -> float:
    """Measure how far an error of their logits would move these, for their size."""
    return float(np.linalg.norm(shares * (1 - shares)) / max(float(np.linalg.norm(shares)), 1))
