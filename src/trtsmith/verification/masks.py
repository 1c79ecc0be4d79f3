"""Padding masks that samples seldom have: padded on the left, and hiding a whole row."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from trtsmith.core.arrays import Arrays, is_finite
from trtsmith.core.shapes import Profile
from trtsmith.errors import ExecutionError
from trtsmith.runtime.runner import Runner
from trtsmith.verification.cases import MASKED, Call, Case

_ENOUGH_TOKENS = 4


def with_other_masks(source: Runner, cases: Sequence[Case]) -> Iterator[Case]:
    """Repeat a small case with each. One that the source itself cannot answer is left out."""
    calls = dict.fromkeys(part for case in cases for part in case.parts)
    names = [s.name for s in source.inputs if all(_pads(call.inputs[s.name]) for call in calls)]
    if not names:
        return
    small = min(cases, key=lambda c: (-min(c.shapes[names[0]][1], _ENOUGH_TOKENS), c.size)).inputs
    masks = {name: small[name] for name in names}
    for change in (_padded_on_the_left, _with_an_empty_row):
        inputs: Arrays = small | {name: change(mask) for name, mask in masks.items()}
        with contextlib.suppress(ExecutionError):
            if all(map(is_finite, (outputs := source(inputs)).values())):
                yield Case(MASKED, [Call(inputs, outputs)])


def has_a_stray_mask(case: Case, profile: Profile) -> bool:
    """Tell whether a padding mask has the range of other inputs, and the shape of none of them.

    PyTorch's libraries may pad such a mask, which no graph of theirs does.
    """
    shapes = case.shapes
    for name in (name for name, array in case.parts[0].inputs.items() if _pads(array)):
        alike = [other for other in shapes if other != name and profile[other] == profile[name]]
        if alike and all(shapes[other] != shapes[name] for other in alike):
            return True
    return False


def _pads(array: np.ndarray) -> bool:
    """Tell whether it has rows of 0 and 1 that each start or end with 1, as padding masks do."""
    if array.ndim != 2 or not np.isin(array, (0, 1)).all():
        return False
    return not array.size or bool(array[:, 0].all() or array[:, -1].all())


def _padded_on_the_left(mask: np.ndarray) -> np.ndarray:
    turned = mask[:, ::-1].copy()
    turned[:, : (mask.shape[1] + 2) // 4] = 0
    return turned


def _with_an_empty_row(mask: np.ndarray) -> np.ndarray:
    emptied = mask.copy()
    emptied[:1] = 0
    return emptied
