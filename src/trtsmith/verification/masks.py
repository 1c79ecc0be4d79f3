"""Padding masks that samples seldom have: padded on the left, and hiding a whole row."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from trtsmith.core.arrays import Arrays, is_finite
from trtsmith.core.tensors import is_mask
from trtsmith.errors import ExecutionError
from trtsmith.runtime.runner import Runner
from trtsmith.verification.cases import MASKED, Call, Case

_ENOUGH_TOKENS = 4


def with_other_masks(source: Runner, cases: Sequence[Case]) -> Iterator[Case]:
    """Repeat a small case with each. One that the source itself cannot answer is left out."""
    names = [spec.name for spec in source.inputs if is_mask(spec.name) and len(spec.shape) == 2]
    if not names:
        return
    small = min(cases, key=lambda c: (-min(c.shapes[names[0]][1], _ENOUGH_TOKENS), c.size)).inputs
    masks = {name: small[name] for name in names if np.isin(small[name], (0, 1)).all()}
    for change in (_padded_on_the_left, _with_an_empty_row) if masks else ():
        inputs: Arrays = small | {name: change(mask) for name, mask in masks.items()}
        with contextlib.suppress(ExecutionError):
            if all(map(is_finite, (outputs := source(inputs)).values())):
                yield Case(MASKED, [Call(inputs, outputs)])


def _padded_on_the_left(mask: np.ndarray) -> np.ndarray:
    turned = mask[:, ::-1].copy()
    turned[:, : (mask.shape[1] + 2) // 4] = 0
    return turned


def _with_an_empty_row(mask: np.ndarray) -> np.ndarray:
    emptied = mask.copy()
    emptied[:1] = 0
    return emptied
