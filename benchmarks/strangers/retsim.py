"""RETSim, from `pip install --no-deps unisim==1.0.1`, as a search among sentences."""

from pathlib import Path

import numpy as np

from strangers.dinov2 import same_neighbour
from strangers.stranger import Arrays, Samples, Stranger, from_wheel, halves, only, prose

_LETTERS, _BITS = 512, 24


def _samples(_: Path) -> Samples:
    codes = [[*map(ord, line.ljust(_LETTERS, "\0"))] for line in prose(128, 120)]
    return halves({"codes": np.int32(codes)}, 8)


def _in_bits(stored: Arrays) -> Arrays:
    return {"input_1": np.float32(stored["codes"][..., None] >> np.arange(_BITS)[::-1] & 1)}


RETSIM = Stranger(
    fetch=from_wheel("unisim", "unisim/embedder/models/text/retsim/v1.onnx"),
    shapes={"input_1": f"1:4:8,{_LETTERS},{_BITS}"},
    samples=_samples,
    feed=_in_bits,
    answer=lambda run, inputs, _: only(run(inputs)),
    agreement=same_neighbour,
    wording="same nearest neighbour for {:.0%} of sentences",
    listed=False,
)
