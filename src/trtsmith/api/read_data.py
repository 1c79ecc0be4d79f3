"""`read_data`."""

from collections.abc import Iterator, Sequence

import numpy as np
from typing_extensions import Unpack

from trtsmith.core.files import PathLike
from trtsmith.core.tensors import TensorSpec
from trtsmith.data.dataset import Files, refuse_idle_options
from trtsmith.steps.preprocessing import Preprocessing, PreprocessingOptions


def read_data(
    path: PathLike, shape: Sequence[int | None], **options: Unpack[PreprocessingOptions]
) -> Iterator[np.ndarray]:
    """Images or volumes as float32 batches, just as `build` and `run` prepare them.

    `shape` is the model's input, with None for a dynamic axis. Each volume is one batch.

    Keyword Args:
        fit: "resize" (the default), "crop" or "letterbox": how an image reaches the model's size.
        bgr: Put blue first.
        mean, std: Images become `(pixel / 255 - mean) / std`, in the model's order of channels.
        modalities: The endings of a case's NIfTI files, in the order of the channels.
        clip: Two percentiles of each volume, to clip it to.
        standardise: Give each volume's non-zero voxels a mean of 0 and a deviation of 1.
        background: The value for voxels that were zero.
    """
    files = Files(path, how := Preprocessing.parse(options))
    refuse_idle_options(files, how.given())
    batches = files.batches([TensorSpec("input", "float32", tuple(shape))], ())
    return (np.ascontiguousarray(batch["input"], np.float32) for batch in batches)
