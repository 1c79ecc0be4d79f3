"""What each version of TensorRT proper's parser lacks, as its source and its changelog tell."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.formats.tensorrt_versions import Version

NEWEST: Version = (99, 0)  # Stands for a gap that no source shows to be closed.


class Gap(NamedTuple):
    operators: str
    until: Version  # The first version without it.
    applies: Callable[[ir.Node], object] = lambda node: True
    narrow: tuple[str, ...] = ()  # If any, it shows only in these precisions.


def _scales(node: ir.Node) -> bool:
    return any(node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta"))


def _mixes_types(node: ir.Node) -> bool:
    return len({value.dtype for value in node.inputs if value is not None}) > 1


def _lacks_a_state(node: ir.Node) -> bool:
    return None in (*node.inputs, *[None] * 7)[5 : 7 if node.op_type == "LSTM" else 6]


_BOTH = "fp16", "bf16"
GAPS = (
    Gap("Hardmax IsInf LayerNormalization", (8, 6)),
    Gap("Gelu GroupNormalization Mish", (10, 0)),
    Gap("Pow", (10, 8), _mixes_types),
    Gap("Attention", (10, 14)),
    Gap("RMSNormalization RotaryEmbedding TensorScatter", (10, 15)),
    Gap("ScatterElements ScatterND", NEWEST, lambda n: "reduction" in n.attributes),
    # It knows only the name "bicubic", and takes any other for "nearest" without a word.
    Gap("GridSample", (11, 0), lambda n: n.attributes.get_string("mode") == "cubic"),
    Gap(
        "AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow "
        "CenterCropPad Col2Im Compress ConvInteger DFT Det DynamicQuantizeLinear HammingWindow "
        "HannWindow MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix Multinomial "
        "NegativeLogLikelihoodLoss QLinearConv QLinearMatMul STFT SoftmaxCrossEntropyLoss Unique",
        NEWEST,
    ),
    Gap("InstanceNormalization Shrink", (11, 0), narrow=("bf16",)),
    # It adds FP32 constants to these, which a strongly typed network cannot mix with others.
    Gap("GRU IsInf MeanVarianceNormalization Shrink", (11, 0), narrow=_BOTH),
    Gap("LSTM RNN", (11, 0), _lacks_a_state, _BOTH),
    Gap("Gemm", (11, 0), _scales, _BOTH),
)


def newest_opset(version: Version) -> int | None:
    """Return the limit, for the versions that have one below what exporters write."""
    return 17 if version < (9, 0) else None


def _nodes(model: ir.Model, gaps: list[Gap]) -> Iterator[ir.Node]:
    for node in model.graph.all_nodes():
        if not node.domain and any(
            node.op_type in gap.operators.split() and gap.applies(node) for gap in gaps
        ):
            yield node


def lacking(model: ir.Model, version: Version) -> list[ir.Node]:
    """List the nodes that this version cannot take. Plugins are not known here."""
    foreign = [node for node in model.graph.all_nodes() if node.domain == "com.microsoft"]
    return [*_nodes(model, [g for g in GAPS if version < g.until and not g.narrow]), *foreign]


def misread(model: ir.Model, version: Version) -> list[ir.Node]:
    """List those of them that the parser takes, and computes wrongly."""
    return [node for node in lacking(model, version) if node.op_type == "GridSample"]


def wide_nodes(model: ir.Model, version: Version | None, precision: str) -> dict[str, str]:
    """Name the nodes that this version takes only in FP32, each with that reason."""
    narrow = precision if precision in ("fp32", "bf16") else "fp16"
    gaps = [gap for gap in GAPS if version and version < gap.until and narrow in gap.narrow]
    return {
        str(node.name): f"this TensorRT's parser cannot take {node.op_type} in {narrow}"
        for node in _nodes(model, gaps)
    }
