"""ONNX files, read and written."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtsmith.core.files import unreadable, writing
from trtsmith.errors import InputError
from trtsmith.graph import limits

# Protobuf stops at 2 GiB. Models near that keep their weights in a second file.
INLINE_LIMIT = 1536 << 20
# Protobuf also copies them several times, so temporary files do that much sooner.
SCRATCH_INLINE_LIMIT = 128 << 20


def read_model(path: Path) -> ir.Model:
    """Read the graph. External weights are checked for, and stay on disk until they are used."""
    limits.check_file(path)
    try:
        proto = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise unreadable(path, "an ONNX model") from error
    if not proto.graph.output or not proto.opset_import:
        raise unreadable(path, "an ONNX model")
    limits.check_structure(proto, path)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"'{path}' is not valid ONNX: {cause} Export it again.") from error
    limits.check_weights(weight_bytes(model), path)
    for raw in (each for each in proto.graph.initializer if each.HasField("raw_data")):
        declared = model.graph.initializers[raw.name].const_value
        if declared is not None and len(raw.raw_data) < declared.nbytes:
            raise InputError(f"In '{path}', the weight {raw.name!r} is cut off. Export it again.")
    folder = path.parent.absolute()
    for tensor in _external_tensors(model):
        tensor.base_dir = folder
        weights = Path(os.path.normpath(folder / tensor.location))
        if not weights.is_relative_to(os.path.normpath(folder)):
            raise InputError(
                f"'{path}' names weights outside its own folder ({tensor.location!r}), which are "
                "never read. Export it again with the weights beside it."
            )
        if not weights.is_file() or weights.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise InputError(
                f"The weight file '{weights}' is missing or cut off. Copy it beside '{path.name}'."
            )
    return model


def weight_files(model: ir.Model) -> list[Path]:
    return sorted({Path(tensor.path) for tensor in _external_tensors(model)})


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    held = [
        attribute.value
        for node in model.graph.all_nodes()
        for attribute in node.attributes.values()
    ]
    return [t for t in (*weights(model), *held) if isinstance(t, ir.ExternalTensor)]


def weights(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value.const_value for value in values if value.const_value is not None]


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in weights(model))


def write_model(model: ir.Model, path: Path, inline_limit: int = INLINE_LIMIT) -> int:
    """Write one file, with the weights in `PATH.data` only if need be. Returns the size."""
    with writing(path):
        if weight_bytes(model) <= inline_limit:
            return path.write_bytes(serialise(model))
        data = path.with_name(f"{path.name}.data")
        ir.save(model, path, format="protobuf", external_data=data.name)
        return path.stat().st_size + data.stat().st_size


def serialise(model: ir.Model) -> bytes:
    if _external_tensors(model):
        model = ir.external_data.load_to_model(model.clone())
    return ir.serde.serialize_model(model).SerializeToString()
