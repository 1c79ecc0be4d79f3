"""torchvision's operators that an exporter lacks, as the standard ONNX operators."""

from typing import Any

import torch

from trtsmith.frontends.frameworks.torch.substitutes import Function, onnx_node

DESCRIPTION = "torchvision's operators became ONNX's standard ones."


def _deform(*arguments: Any) -> torch.Tensor:
    x, weight, offset, mask, bias, *by_axis, groups, offset_groups, use_mask = arguments
    by_axis = [int(each) for each in by_axis]
    settings = {
        "strides": by_axis[:2],
        "pads": by_axis[2:4] * 2,
        "dilations": by_axis[4:],
        "kernel_shape": [int(size) for size in weight.shape[2:]],
        "group": int(groups),
        "offset_group": int(offset_groups),
    }
    shape = x.shape[0], weight.shape[0], *offset.shape[2:]
    inputs = [x, weight, offset, bias, mask if use_mask else None]
    return onnx_node("DeformConv", inputs, settings, [(x.dtype, shape)])[0]


def _pool(x: torch.Tensor, rois: torch.Tensor, scale: float, height: int, width: int) -> Any:
    """Pool each region. The places of the maxima serve only gradients, so there are none."""
    settings = {"pooled_shape": [height, width], "spatial_scale": float(scale)}
    shape = rois.shape[0], x.shape[1], height, width
    return onnx_node("MaxRoiPool", [x, rois], settings, [(x.dtype, shape)])[0], None


FORMS: dict[str, Function] = {"torchvision::deform_conv2d": _deform, "torchvision::roi_pool": _pool}
