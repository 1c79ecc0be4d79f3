"""RivaGAN, from `pip install --no-deps invisible-watermark==0.2.0`, reading watermarks."""

from pathlib import Path

import numpy as np
import trained

from strangers.stranger import (
    Samples,
    Stranger,
    from_wheel,
    halves,
    in_wheel,
    only,
    original,
    share_equal,
)

_WHEEL, _SIDE, _PICTURES, _BITS = "invisible-watermark", 48, 64, 32


def _samples(_: Path) -> Samples:
    frames = 2 * trained.photos(_PICTURES, _SIDE)[:, :, None] - 1
    bits = np.float32(np.random.default_rng(0).integers(2, size=(_PICTURES, _BITS)))
    mark = original(in_wheel(_WHEEL, "imwatermark/rivagan_encoder.onnx"))
    return halves({"frame": only(mark({"frame": frames, "data": bits})).clip(-1, 1)}, 8)


RIVAGAN = Stranger(
    fetch=from_wheel(_WHEEL, "imwatermark/rivagan_decoder.onnx"),
    shapes={"frame": f"1:4:8,3,1,{_SIDE},{_SIDE}"},
    samples=_samples,
    answer=lambda run, inputs, _: only(run(inputs)) > 0.52,
    agreement=share_equal,
    wording="{:.1%} of the bits the same",
    listed=False,
)
