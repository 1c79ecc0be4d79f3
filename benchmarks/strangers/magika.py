"""Magika, from `pip install --no-deps magika==1.0.3`, naming the types of scikit-learn's files."""

import importlib.metadata
import itertools
from pathlib import Path

import numpy as np

from strangers.stranger import Samples, Stranger, from_wheel, halves, only, share_equal

_END, _FILES = 1024, 128  # It reads so many bytes at each end of a file.


def _samples(_: Path) -> Samples:
    """Take files of each suffix in turn."""
    by_suffix: dict[str, list[bytes]] = {}
    for file in sorted(importlib.metadata.files("scikit-learn") or ()):
        if file.suffix != ".pyc" and len(content := file.read_binary().strip()) >= _END:
            by_suffix.setdefault(file.suffix, []).append(content[:_END] + content[-_END:])
    ends = [*filter(None, itertools.chain(*itertools.zip_longest(*by_suffix.values())))][:_FILES]
    rows = np.int32([list(each) for each in ends])
    return halves({"bytes": np.random.default_rng(0).permutation(rows)}, 8)


MAGIKA = Stranger(
    fetch=from_wheel("magika", "magika/models/standard_v3_3/model.onnx"),
    shapes={"bytes": f"1:4:8,{2 * _END}"},
    samples=_samples,
    answer=lambda run, inputs, _: only(run(inputs)).argmax(-1),
    agreement=share_equal,
    wording="same type for {:.0%} of files",
    listed=False,
)
