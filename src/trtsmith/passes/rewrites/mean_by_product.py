"""The mean of a large 16-bit feature map, as in squeeze and excitation, starts as a matrix product.

For a mean, TensorRT-RTX moves the map's channels first, and later back. A product reads it as
convolutions leave it. So small maps gain too, where they would be concatenated in that kernel.
"""

import math

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.normalisation import SMALL_MAP, averaged_map, mean_along
from trtsmith.passes.rewrites.summing import in_fp32

_ROWS = 8  # Of the product. Each sums pixels of its own, so that no sum in 16 bits is long.
_PIXELS = range(48, 1025)  # In each product.
_BEST_PIXELS = 320


@rewrite(order=125, by_layer=False)
def mean_by_product(node: ir.Node, add: Form) -> ir.Value | None:
    if not (found := averaged_map(node)) or (data := found.data).dtype not in NARROW:
        return None
    counts = [count for count in _PIXELS if not found.pixels % count]
    is_large = found.pixels > SMALL_MAP or is_a(data.producer(), "Concat")
    if not (counts and is_large) or found.channels % 8:
        return None
    count = min(counts, key=lambda count: (count % 8 > 0, abs(math.log(count / _BEST_PIXELS))))
    scale = 2.0 ** -math.ceil(math.log2(count / _ROWS))  # Exact, and no sum can overflow.
    shares = np.eye(_ROWS)[:, np.arange(count) * _ROWS // count] * scale
    pixels = add("Reshape", add("Transpose", data, perm=[0, 2, 3, 1]), [-1, count, found.channels])
    sums = add("MatMul", shares.astype(data.dtype.numpy()), pixels)
    sums = add("Reshape", sums, [-1, found.pixels // count * _ROWS, found.channels])
    means = add("Mul", in_fp32(add, sums), np.float32(_ROWS / count / scale))
    mean = mean_along(node, add, add("Cast", means, to=int(data.dtype)), 1, keepdims=1)
    return add("Reshape", mean, [0, *found.kept])
