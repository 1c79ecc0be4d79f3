from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trtsmith.core.files import PathLike
from trtsmith.core.tensors import TensorSpec
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.options.options import takes
from trtsmith.tasks.data.dataset import Dataset


@takes(Preprocessing)
def read_data(path: PathLike, shape: Sequence[int | None], **options: Any) -> Iterator[np.ndarray]:
    """Read images or volumes as float32 batches, just as `build` and `run` prepare them.

    `shape` is the model's input, with None for a dynamic axis. Each volume is one batch.
    """
    data = Dataset(path, Preprocessing.of(options))
    batches = data.batches([TensorSpec("input", "float32", tuple(shape))])
    return (np.ascontiguousarray(batch["input"], np.float32) for batch in batches)
