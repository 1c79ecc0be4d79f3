"""Bring a graph into the one form that all later steps expect, without changing its function.

Afterwards functions are inlined, constants are initializers, names are unique, inputs state the
axes that the profiles fix, and types and shapes come from inference, not from the exporter's notes.
"""

import logging
import math
from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, version_converter

from trtsmith.core.progress import logging_at
from trtsmith.core.shapes import Profile, Shapes
from trtsmith.errors import InputError
from trtsmith.graph.describe import constant, input_specs, is_collection
from trtsmith.graph.pooling import spell_out_rounding

_LARGEST_FOLDED = 16384  # Elements.
_HELD = "held"  # A domain that hides a node from a pass.
_NOT_FOLDED = ("SplitToSequence", "ConcatFromSequence")
# What normalises or standardises weights. The folder would leave large ones to each run.
_WEIGHT_NORM = (
    "BatchNormalization",
    "Div",
    "Mul",
    "Pow",
    "ReduceL2",
    "ReduceMean",
    "Reshape",
    "Sub",
)
_MISREAD = {
    "GridSample": ("mode", "linear"),
    "ScatterElements": ("reduction", "none"),
    "ScatterND": ("reduction", "none"),
}


def tidy(source: ir.Model, profiles: Sequence[Profile] = ()) -> ir.Model:
    model = source.clone()
    try:
        common.InlinePass()(model)
        common.RemoveInitializersFromInputsPass()(model)
        common.TopologicalSortPass()(model)
        for node in model.graph.all_nodes():
            node.name = node.name or next((v.name for v in node.outputs if v.name), node.op_type)
        common.NameFixPass()(model)
        if profiles:
            _state_input_shapes(model, profiles)
        _lift_constants(model)
        infer_types(model)
        while any(map(spell_out_rounding, model.graph.all_nodes())):
            infer_types(model)
        _fold_constants(model)
        _lift_constants(model)
        common.OutputFixPass()(model)
        drop_unused(model)
        common.NameFixPass()(model)
    except (ir.passes.PassError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The graph is malformed: {error.__cause__ or error}. Export the model again."
        ) from error
    _drop_misread_defaults(model)
    infer_types(model)
    return model


def _drop_misread_defaults(model: ir.Model) -> None:
    """Leave out defaults that the parsers of TensorRT 10 refuse, or take for something else."""
    for node in model.graph.all_nodes():
        name, default = _MISREAD.get(node.op_type, ("", ""))
        if name and not node.domain and node.attributes.get_string(name) == default:
            del node.attributes[name]


def _fold_constants(model: ir.Model) -> None:
    for node in model.graph.all_nodes():  # The folder makes a Cast of it too, without its settings.
        like = node.inputs[1] if node.op_type == "CastLike" and node.attributes else None
        if like is not None and like.dtype is not None:
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", int(like.dtype))
            node.resize_inputs(1)
    # Its rules for these write nodes that older opsets lack, so they are left to a repair.
    held = [n for n in model.graph.all_nodes() if n.op_type in _NOT_FOLDED and not n.domain]
    for node in held:
        node.domain = _HELD
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_may_fold)
    for node in held:
        node.domain = ""


def _may_fold(node: ir.Node) -> bool | None:
    """Refuse to make a small constant a large one. None leaves it to the folder."""
    if any(map(is_collection, node.outputs)) or _is_evaluated_wrongly(node):
        return False
    shapes = [value.shape for value in node.outputs]
    if not all(shape is not None and shape.is_static() for shape in shapes):
        return False if node.op_type in ("Expand", "Tile", "Range", "Pad", "OneHot") else None
    taken = sum(v.const_value.size for v in node.inputs if v and v.const_value is not None)
    given = sum(math.prod(shape.numpy()) for shape in shapes if shape is not None)
    if given > max(taken, _LARGEST_FOLDED):
        return False
    # The older exporter fills a Pad's widths so. Unfolded, they leave every later shape unknown.
    is_widths = node.op_type == "ConstantOfShape" and node.outputs[0].dtype == ir.DataType.INT64
    return True if is_widths or node.op_type in _WEIGHT_NORM else None


def _is_evaluated_wrongly(node: ir.Node) -> bool:
    """ONNX's evaluator trains an older BatchNormalization, and sums 16-bit floats in 16 bits."""
    if node.op_type == "BatchNormalization":
        return node.graph is None or node.graph.opset_imports.get("", 0) < 14
    dtype = node.outputs[0].dtype
    return node.op_type.startswith("Reduce") and dtype is not None and "FLOAT16" in dtype.name


def inferred_shapes(source: ir.Model, inputs: Shapes) -> Shapes:
    """Infer a tidy model's shapes from those of its inputs, with nothing run."""
    model = source.clone()
    for value in model.graph.inputs:
        value.shape = ir.Shape(inputs[str(value.name)])
    infer_types(model)
    nodes = model.graph.all_nodes()
    values = (v for node in nodes for v in (*node.inputs, *node.outputs) if v is not None)
    return {
        str(value.name): tuple(value.shape.numpy())
        for value in values
        if value.shape is not None and value.shape.is_static()
    }


def _lift_constants(model: ir.Model) -> None:
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    model.ir_version = max(model.ir_version, 4)  # Before 4, initializers had to be inputs.


def drop_unused(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]


def with_outputs(model: ir.Model, outputs: Sequence[ir.Value]) -> ir.Model:
    """Make these the model's only outputs, in place, and drop what they do not need."""
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    drop_unused(model)
    return model


def _state_input_shapes(model: ir.Model, profiles: Sequence[Profile]) -> None:
    # TensorRT takes axes of one name to be equal, so a name is kept only where ranges agree.
    first_ranges: dict[str, list] = {}
    for value, spec in zip(model.graph.inputs, input_specs(model), strict=True):
        shape: list[int | str] = []
        for index, symbol in enumerate(spec.shape):
            ranges = [profile[spec.name][index] for profile in profiles]
            if len({size for axis in ranges for size in axis}) == 1:
                shape.append(ranges[0].min)
            elif isinstance(symbol, str) and first_ranges.setdefault(symbol, ranges) == ranges:
                shape.append(symbol)
            else:
                shape.append(f"axis{index}_of_input{model.graph.inputs.index(value)}")
        value.shape = ir.Shape(shape)


def infer_types(model: ir.Model) -> None:
    """Work out types and shapes afresh. Outputs keep their types, and at least their ranks."""
    ranks = {value: len(value.shape) for value in model.graph.outputs if value.shape is not None}
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
            if not value.is_graph_output() and node.domain == "":
                value.type = None
    (infer := common.ShapeInferencePass(check_type=False, strict_mode=False))(model)
    for node in model.graph.all_nodes():  # ONNX gives no rank to the STFT of a dynamic length.
        if node.op_type == "STFT" and node.outputs[0].shape is None:
            node.outputs[0].shape = ir.Shape([None, None, None, 2])
            infer(model)
    for value, rank in ranks.items():
        if value.shape is None:
            value.shape = ir.Shape([None] * rank)


def raise_opset(model: ir.Model, opset: int, purpose: str) -> None:
    current = model.opset_imports.get("", opset)
    if current >= opset:
        return
    refusal = InputError(
        f"{purpose} needs opset {opset}, and this model cannot be converted from {current}. "
        f"Export it with opset {opset} or later."
    )
    # ONNX Runtime keeps a few operators of its own in the standard's domain, which stop this.
    for node in model.graph.all_nodes():
        if (
            node.op_type.endswith("LayerNormalization")
            and not node.domain
            and not onnx.defs.has(node.op_type, current)
        ):
            node.domain, model.opset_imports[_HELD] = _HELD, 1
    try:
        with logging_at(logging.CRITICAL, version_converter.__name__):  # It warns of its fallback.
            version_converter.convert_version(model, opset, fallback=True)
    except (ir.passes.PassError, RuntimeError) as error:
        raise refusal from error
    if model.opset_imports[""] < opset:
        raise refusal
    if model.opset_imports.pop(_HELD, None):
        for node in model.graph.all_nodes():
            node.domain = "" if node.domain == _HELD else node.domain
    model.ir_version = max(model.ir_version, 10)
    _lift_constants(model)
    if current < 11 <= opset:
        _keep_old_resizing(model)
    _drop_misread_defaults(model)
    common.NameFixPass()(model)
    infer_types(model)


def _keep_old_resizing(model: ir.Model) -> None:
    """ONNX's converter leaves a Resize with the defaults of opset 11, which shift its pixels."""
    for node in model.graph.all_nodes():
        if node.op_type == "Resize" and not node.domain:
            scales = constant(node.inputs[2])
            rounding = "ceil" if scales is not None and scales.max() <= 1 else "floor"
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", rounding))
