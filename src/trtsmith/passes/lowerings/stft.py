"""STFT gathers the frames, and takes the DFT of each."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import INT64, is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("STFT")
def stft(node: ir.Node, add: Form) -> ir.Value | None:
    signal, step, window, length = operands(node, add, 4)
    if not is_typed(node):
        return None
    if length is None:
        length = signal.size(1) if window is None else window.size(0)
    step, length = (each.to(INT64).op("Squeeze") for each in (step, length))
    starts = ((signal.size(1) - length) / step + 1).count() * step
    signal = signal.trailing(3 - signal.rank)  # PyTorch leaves out the axis of a real signal.
    frames = signal.take(starts.trailing(1) + length.count(), 1)
    if window is not None:
        frames *= window.trailing(1)
    axis = {"axis": 2} if add.opset < 20 else {}
    return frames.op("DFT", onesided=node.attributes.get_int("onesided", 1), **axis).value
