"""Pads the tokens of several texts into a model's inputs."""

import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats.processor import MASK, TOKEN_INPUTS

_IDS, _, _TYPES, _POSITIONS = TOKEN_INPUTS


def token_inputs(texts: Sequence[Any], names: Sequence[str], size: int, filler: int) -> Arrays:
    """Each text is a `tokenizers.Encoding`. The ids are padded with `filler`, and others with 0."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    is_real = np.arange(size) < lengths[:, None]

    def padded(rows: Iterable[list[int]], value: int) -> np.ndarray:
        values, whole = array.array("I"), np.full(is_real.shape, value, np.int64)
        for row in rows:
            values.fromlist(row)
        whole[is_real] = np.asarray(values)
        return whole

    def types() -> np.ndarray:
        """Single texts follow one template, so the longest shows whether any has a second type."""
        if any(texts[int(lengths.argmax())].type_ids) or any(
            each.n_sequences > 1 for each in texts
        ):
            return padded((each.type_ids for each in texts), 0)
        return np.zeros(is_real.shape, np.int64)

    makers = {
        _IDS: lambda: padded((each.ids for each in texts), filler),
        MASK: lambda: is_real.astype(np.int64),
        _TYPES: types,
        _POSITIONS: lambda: np.arange(size, dtype=np.int64) * is_real,
    }
    return {name: makers[name]() for name in names}
