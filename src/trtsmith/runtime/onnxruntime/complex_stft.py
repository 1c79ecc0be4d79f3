"""Keeps ONNX Runtime from the STFT of a complex signal, for which 1.30 reads past its input.

The transform is linear, so it is that of the real parts plus i times that of the imaginary ones.
"""

import functools

import numpy as np
import onnx_ir as ir

from trtsmith.graph.edit import Editor


def with_real_transforms(source: ir.Model) -> ir.Model:
    """Return a copy whose transforms all take real signals, or the model itself if they do."""
    if not any(map(_may_be_complex, source.graph.all_nodes())):
        return source
    model = source.clone()
    editor = Editor(model)
    for node in list(filter(_may_be_complex, model.graph.all_nodes())):
        add, (signal, *others) = functools.partial(editor.before, node), node.inputs
        parts = add("Pad", signal, [0, 0, 0, 0, 0, 1])  # Of a real signal, the second is zero.
        real, imaginary = (
            add("STFT", add("Gather", parts, [part], axis=2), *others, onesided=0)
            for part in (0, 1)
        )
        signs = add("CastLike", np.array([-1, 1], np.float32), real)
        turned = add("Mul", add("Gather", imaginary, [1, 0], axis=3), signs)
        editor.replace(node, add("Add", real, turned))
    return model


def _may_be_complex(node: ir.Node) -> bool:
    signal = node.inputs[0] if node.op_type == "STFT" and not node.domain else None
    shape = signal.shape if signal else None
    two_sided = not node.attributes.get_int("onesided", 1)
    return shape is not None and len(shape) == 3 and shape[2] != 1 and two_sided
