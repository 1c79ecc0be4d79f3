"""Finds the sample for which a model gives NaN or infinity, where its source was not seen to."""

from typing import NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays, is_finite
from trtsmith.errors import ExecutionError, InputError, TrtsmithError
from trtsmith.runtime.batching import SQUEEZED, Joiner, Piece
from trtsmith.runtime.runner import Runner

_KEEP = "If such values are right for this model, add --allow-nan."


class Fault(NamedTuple):
    row: int
    output: str
    bad_input: str | None  # One that is not finite itself.

    def error(self, sample: str, precision: str) -> TrtsmithError:
        found = f"Output {self.output!r} holds NaN or infinity for {sample}"
        if self.bad_input:
            return InputError(f"{found}, as input {self.bad_input!r} does. Mend the data. {_KEEP}")
        remedy = "Check that the inputs have the scale that the model was trained on."
        if precision != "fp32":
            remedy += (
                " If so, they overflow its precision: build it again with such samples in --data, "
                "or with --precision bf16 or fp32."
            )
        return ExecutionError(f"{found}, though its inputs are finite. {remedy} {_KEEP}")


def first_fault(runner: Runner, joiner: Joiner, piece: Piece, outputs: Arrays) -> Fault | None:
    known, rows = runner._verified and runner._verified.non_finite_outputs, {}
    for name, array in outputs.items():
        if name in (known or ()) or is_finite(array):
            continue
        # Where nothing is known of the source, minus infinity may be a masked score.
        bad = ~np.isfinite(array) & ((array != -np.inf) if known is None else True)
        axis = joiner.axis(name, [(piece.size or 1, array.shape)], piece)
        by_row = bad[None] if axis in (None, SQUEEZED) else np.moveaxis(bad, axis or 0, 0)
        if found := [row for row, each in enumerate(by_row[: piece.rows]) if each.any()]:
            rows[name] = found[0]
    if not rows:
        return None
    row = rows[output := min(rows, key=rows.__getitem__)]
    given = {n: a for n, a in piece.inputs.items() if isinstance(a, np.ndarray)}  # Not pictures.
    own = {n: a[row] if a.shape[:1] == (piece.size,) else a for n, a in given.items()}
    return Fault(row, output, next((n for n, a in own.items() if not is_finite(a)), None))
