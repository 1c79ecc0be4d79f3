"""PyTorch's export, TensorRT's builder and first runs, at their defaults: the baseline for time.

The model keeps its own precision, and nothing is verified.
"""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from contenders import tensorrt

Corners = list[dict[str, torch.Tensor]]  # Inputs of the smallest, optimal and largest shapes.


def corners(shapes: dict[str, str], sample: dict[str, np.ndarray]) -> Corners:
    def filled(name: str, corner: int) -> torch.Tensor:
        shape = [int((axis.split(":") * 3)[corner]) for axis in shapes[name].split(",")]
        return torch.from_numpy(np.resize(sample[name], shape))

    return [{name: filled(name, corner) for name in shapes} for corner in range(3)]


def export(module: torch.nn.Module, inputs: Corners, path: Path) -> Path:
    smallest, _, largest = inputs  # An example of size 1 would fix its axis.
    dynamic = {
        name: {
            axis: torch.export.Dim.DYNAMIC
            for axis, size in enumerate(tensor.shape)
            if size != smallest[name].shape[axis]
        }
        for name, tensor in largest.items()
    }
    torch.onnx.export(module, (), path, kwargs=largest, dynamic_shapes=dynamic, verbose=False)
    return path


def without_question_marks(graph: Path, path: Path) -> Path:
    """Copy the graph with no axis called "?", as TensorRT would hold all of those equal."""
    model = onnx.load(graph)
    for value in (*model.graph.input, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == "?":
                axis.Clear()
    onnx.save(model, path)
    return path


def build(graph: Path, inputs: Corners) -> Any:
    trt = tensorrt()
    builder = trt.api.Builder(trt.logger)
    network = trt.create_network(builder)
    parser = trt.api.OnnxParser(network, trt.logger)
    _require(parser.parse_from_file(str(graph)))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name in inputs[0]:
        profile.set_shape(name, *(tuple(corner[name].shape) for corner in inputs))
    config.add_optimization_profile(profile)
    return _require(builder.build_serialized_network(network, config))


def run_once_each(plan: Any, inputs: Corners) -> None:
    runtime, stream = tensorrt().api.Runtime(tensorrt().logger), torch.cuda.Stream()
    engine = _require(runtime.deserialize_cuda_engine(plan))
    context = _require(engine.create_execution_context())
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    for corner in inputs:
        tensors = {name: tensor.cuda() for name, tensor in corner.items()}
        for name, tensor in tensors.items():
            _require(context.set_input_shape(name, tuple(tensor.shape)))
        for name in set(names) - set(corner):
            count = math.prod(tuple(context.get_tensor_shape(name)))
            size = count * engine.get_tensor_dtype(name).itemsize
            tensors[name] = torch.empty(size, dtype=torch.uint8, device="cuda")
        for name, tensor in tensors.items():
            _require(context.set_tensor_address(name, tensor.data_ptr()))
        torch.cuda.synchronize()
        _require(context.execute_async_v3(stream.cuda_stream))
        stream.synchronize()


def seconds(source: Any, inputs: Corners, scratch: Path) -> float:
    """Time all the steps. An ONNX file needs no export."""
    path = scratch / "plain.onnx"
    graph = without_question_marks(source, path) if isinstance(source, Path) else None
    start = time.perf_counter()
    run_once_each(build(graph or export(source, inputs, path), inputs), inputs)
    return time.perf_counter() - start


def _require(result: Any) -> Any:
    if result is None or result is False:
        raise RuntimeError(f"TensorRT failed: {tensorrt().take_errors()}")
    return result
