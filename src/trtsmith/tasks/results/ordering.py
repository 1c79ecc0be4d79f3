"""Puts the results of texts that were sorted by length back in their order."""

from collections.abc import Iterable, Iterator

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.runtime.batching import Piece
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.results.finished import FinishedCall


def may_sort(runner: Runner) -> bool:
    """Tell whether a sample's outputs are its own, and of one small size, so that many can wait."""
    shapes = [each.shape for each in runner.outputs]
    fixed = all(
        s and all(isinstance(n, int) for n in s[1:]) and not isinstance(s[0], int) for s in shapes
    )
    return bool(shapes and fixed and runner._verified and runner._verified.independent_samples)


def in_their_order(calls: Iterable[FinishedCall]) -> Iterator[FinishedCall]:
    """Join the calls on texts that were sorted together into one."""
    outputs = Arrays()
    for call in calls:
        if not (order := call.batch.order):
            yield call
            continue
        places, count = order.places[call.rows], len(call.batch.contents)
        for name, array in call.outputs.items():
            if name not in outputs:
                outputs[name] = np.empty((count, *array.shape[1:]), array.dtype)
            outputs[name][places] = array[: len(places)]
        if order.is_last and call.piece.last:
            piece = Piece(call.piece.inputs, True, count, count)
            yield FinishedCall(call.number, call.batch, slice(0, count), piece, outputs)
            outputs = Arrays()
