"""ONNX files, read and written."""

import contextlib
import os
import threading
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from trtsmith.core.files import names_another_format, require_beside, unreadable, writing
from trtsmith.errors import InputError
from trtsmith.formats.privacy import without_training_data
from trtsmith.graph import limits

# Protobuf stops at 2 GiB. Models near that keep their weights in a second file.
INLINE_LIMIT = 1536 << 20
# Protobuf also copies them several times, so temporary files do that much sooner.
SCRATCH_INLINE_LIMIT = 128 << 20


def read_model(path: Path) -> ir.Model:
    """Read the graph. External weights are checked for, and stay on disk until they are used."""
    model = _read_graph(path)
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = _located(value.const_value, path)
    for node in model.graph.all_nodes():
        for name, attribute in node.attributes.items():
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, _located(attribute.value, path))
    return model


def weight_locations(path: Path) -> list[str]:
    """List the external weights that the graph names, as seen from its folder."""
    tensors = _external_tensors(_read_graph(path))
    return sorted({_location(tensor, path).as_posix() for tensor in tensors})


def _read_graph(path: Path) -> ir.Model:
    limits.check_file(path)
    try:
        proto = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        if names_another_format(path, ".onnx", ".pt", ".pth"):
            raise InputError(f"'{path}' is a {path.suffix} file, not an ONNX model. Name a model.")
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
    return model


class _MappedTensor(ir.ExternalTensor):
    """A weight on disk, whose mapping stays open while another constant is a view of it.

    Copies of a graph share it, and writing one releases it while other threads may be reading.
    """

    _mapping = threading.RLock()

    def numpy(self) -> np.ndarray:
        with self._mapping:
            return super().numpy()

    def tobytes(self) -> bytes:
        with self._mapping:
            return super().tobytes()

    def release(self) -> None:
        with self._mapping:
            with contextlib.suppress(BufferError):
                super().release()
            self.raw = None


def _location(tensor: ir.ExternalTensor, model: Path) -> Path:
    location = Path(os.path.normpath(tensor.location))
    if location.anchor or ".." in location.parts:
        raise InputError(
            f"'{model}' names weights outside its own folder ({tensor.location!r}), which are "
            "never read. Export it again with the weights beside it."
        )
    return location


def _located(tensor: ir.ExternalTensor, model: Path) -> ir.ExternalTensor:
    """Give a weight its whole path: beside the model or, if that is a link, beside its target.

    onnx-ir follows no links from a base folder, and caches such as Hugging Face's are made of them.
    """
    location = _location(tensor, model)
    places = [each.parent / location for each in (model.absolute(), model.resolve())]
    file = next(filter(os.path.isfile, places), None)
    if not file or file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise InputError(
            f"The weight file '{places[0]}' is missing or cut off. Copy it beside '{model.name}'."
        )
    require_beside(file, model)
    return _MappedTensor(
        file, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=tensor.name or ""
    )


def weight_files(model: ir.Model) -> list[Path]:
    return sorted({Path(tensor.path) for tensor in _external_tensors(model)})


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    held = (each.value for node in model.graph.all_nodes() for each in node.attributes.values())
    return [t for t in (*weights(model), *held) if isinstance(t, ir.ExternalTensor)]


def weights(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value.const_value for value in values if value.const_value is not None]


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in weights(model))


def without_remarks(model: ir.Model) -> ir.Model:
    """Return a copy without what exporters have noted, such as the paths of source files."""
    plain = common.ClearMetadataAndDocStringPass()(model.clone()).model
    plain.doc_string = None
    plain.metadata_props.update(without_training_data(plain.metadata_props))
    return plain


def write_model(model: ir.Model, path: Path, inline_limit: int = INLINE_LIMIT) -> int:
    """Write one file, with the weights in `PATH.data` only if need be. Return the size."""
    with writing(path):
        if weight_bytes(model) <= inline_limit:
            return path.write_bytes(serialise(model))
        data = path.with_name(f"{path.name}.data")
        # It points the weights at the new file for a while, and threads may share the model.
        ir.save(model.clone(), path, format="protobuf", external_data=data.name)
        return path.stat().st_size + data.stat().st_size


def serialise(model: ir.Model) -> bytes:
    if _external_tensors(model):
        model = ir.external_data.load_to_model(model.clone())
    return ir.serde.serialize_model(model).SerializeToString()
