"""PyTorch's two ONNX exporters."""

import ast
import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from trtsmith.core.progress import GRAPH_LIBRARIES, logging_at
from trtsmith.frontends.frameworks.adapter import Conversion, ExportJob, require

DYNAMO, LEGACY = "torch.onnx (torch.export)", "torch.onnx (TorchScript)"
OPSET = 18  # The default, and the oldest that the newer exporter writes.


def capture(module: torch.nn.Module, tensors: tuple[Any, ...], job: ExportJob) -> Any:
    """Run `torch.export`. An axis that the code pins comes out fixed, without an error."""
    auto, shapes = torch.export.Dim.AUTO, job.axes.values()
    dynamic = tuple({i: auto for i, n in enumerate(shape) if n is None} for shape in shapes)
    with _quiet(), torch.no_grad():
        return torch.export.export(module, tensors, dynamic_shapes=(dynamic,), strict=False)


def program(exported: Any, job: ExportJob, scope: str = "") -> Conversion:
    require("onnxscript")
    from trtsmith.frontends.frameworks.torch.attention import (
        zero_hidden_rows,  # It needs that package too.
    )

    # With gradients, an attention with a learnt bias changes its strides between the two steps.
    with _quiet(), torch.no_grad():
        result = torch.onnx.export(exported, opset_version=job.opset or OPSET, verbose=False)
    assert result is not None
    zero_hidden_rows(result.model.graph)
    for node in result.model.graph.all_nodes():  # After their layers, and not `node_conv2d_17`.
        layers = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(layers) > 1 and (layer := layers[-2].removeprefix(scope).strip(".")):
            node.name = f"/{layer}/{node.op_type}"
        elif "_symbolic" in str(node.name):
            node.name = f"node_{node.op_type}"
        node.metadata_props.clear()
    _widen_indices(result.model.graph)
    inputs = result.model.graph.inputs
    traced = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    for value, name in zip(inputs, exported.graph_signature.user_inputs, strict=False):
        for axis, size in enumerate(getattr(traced.get(name), "shape", ())):
            if str(size).isdecimal():  # The graph may still call it dynamic.
                value.shape = value.shape.copy()
                value.shape[axis] = int(str(size))
    result.save(job.path, external_data=True)
    return Conversion(tuple(value.name for value in inputs))


def _widen_indices(graph: Any) -> None:
    """The exporter gives ScatterND the INT32 indices of `istft`, and it takes only INT64."""
    ir = require("onnx_ir")
    for node in [each for each in graph.all_nodes() if each.op_type == "ScatterND"]:
        if node.inputs[1].dtype != ir.DataType.INT64:
            node.prepend(cast := ir.node("Cast", node.inputs[1:2], {"to": ir.DataType.INT64}))
            cast.outputs[0].name = f"{node.outputs[0].name}_indices"
            node.replace_input_with(1, cast.outputs[0])


def legacy(module: torch.nn.Module, tensors: tuple[Any, ...], job: ExportJob) -> Conversion:
    require("onnx")
    dynamic = {
        name: {i: f"{name}_{i}" for i, size in enumerate(shape) if size is None}
        for name, shape in zip(job.aliases, job.axes.values(), strict=True)
    }
    with _quiet():
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            module = torch.jit.trace(module, tensors, check_trace=False)
        torch.onnx.export(
            module,
            tensors,
            job.path,
            input_names=list(job.aliases),
            dynamic_axes=dynamic,
            opset_version=job.opset or OPSET,
            dynamo=False,
        )
    return Conversion(job.aliases)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    # The exporters warn of what might be wrong, and the result is checked in any case.
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(logging_at(logging.CRITICAL, "torch", "torch.onnx", *GRAPH_LIBRARIES))
        fast_path = torch.backends.mha  # Its fused attention has no ONNX form.
        stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        yield
