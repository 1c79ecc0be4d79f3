"""Pictures and videos of coloured squares, and small models that find them."""

import itertools
from fractions import Fraction
from pathlib import Path

import models
import numpy as np
import onnx
import pytest

COLOURS = ["red", "green", "blue"]
# Each colour, less the others, as its mean over a cell of 8 by 8 pixels.
_PURITY = np.tile((1.5 * np.eye(3) - 0.5)[:, :, None, None] / 64, (1, 1, 8, 8))


def detector(path="spots.onnx"):
    """Score each of 4 by 4 cells by its colour, in YOLO11's layout and with its metadata."""
    cells = [[8 * x + 4, 8 * y + 4, 8, 8] for y, x in itertools.product(range(4), repeat=2)]
    model = models.proto(
        """(float[N,3,32,32] images) => (float[N,7,16] output0) {
            pure = Conv<strides=[8,8]>(images, w, b)  grid = Sigmoid(pure)  scores = Reshape(grid, rows)
            none = MatMul(zeros, scores)  boxes = Add(none, cells)  output0 = Concat<axis=1>(boxes, scores)
        }""",
        w=10 * _PURITY, b=np.full(3, -7.0), rows=[0, 3, 16], zeros=np.zeros((4, 3)), cells=np.float32(cells).T,
    )  # fmt: skip
    stated = {"author": "Ultralytics", "task": "detect", "stride": "32", "imgsz": "[32, 32]"}
    onnx.helper.set_model_props(model, stated | {"names": str(dict(enumerate(COLOURS)))})
    onnx.save(model, path)
    return Path(path)


def segmenter(path="areas.onnx"):
    """Label a pixel 0 if it is dark, and else by its colour from 1."""
    return models.save(
        "(float[N,3,32,32] images) => (float[N,4,32,32] y) { y = Conv(images, w, b) }",
        path,
        w=np.eye(4, 3, -1)[:, :, None, None],
        b=[0.6, 0, 0, 0],
    )


def scene(cell, column, colour=0):
    """Return a frame of 2 by 4 cells with a square in its upper row, and that square's box."""
    pixels = np.zeros((2 * cell, 4 * cell, 3), np.uint8)
    pixels[:cell, column * cell : (column + 1) * cell, colour] = 255
    return pixels, [column * cell, 0, (column + 1) * cell, cell]


def video(
    path, frames, codec="libx264rgb", turn=(), options=None, ticks=None, encoder=None, **settings
):
    """Write 25 frames a second, by default without loss. `ticks` place them in time."""
    av = pytest.importorskip("av")
    with Path(path).open("wb") as file, av.open(file, "w", container_options=options) as container:
        stream = container.add_stream(
            codec, 25, options={"crf": "0"} if "rgb" in codec else encoder
        )
        height, width, _ = frames[0].shape
        settings |= dict(
            height=height, width=width, pix_fmt="rgb24" if "rgb" in codec else "yuv420p"
        )
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if turn and not hasattr(stream, "set_display_rotation"):
            pytest.skip("needs a PyAV that writes a rotation")
        if turn:
            stream.set_display_rotation(*turn)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            if "colorspace" in settings:
                frame = frame.reformat(format="yuv420p", dst_colorspace=settings["colorspace"])
            if ticks:
                frame.pts, frame.time_base = ticks[index], Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
