"""An exporter's graph, given the source's names and checked against what was asked for."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import BuildError, InputError
from trtsmith.frontends.frameworks.adapter import MARKS, ExportJob
from trtsmith.graph.edit import WIDE, Editor
from trtsmith.graph.tidy import raise_opset


def adopt(
    model: ir.Model,
    job: ExportJob,
    aliases: Sequence[str],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[str],
) -> None:
    """Rename the graph's inputs, which it calls `aliases`, and its outputs."""
    graph, exporter, opset = model.graph, job.exporter, job.opset
    if opset not in (None, written := model.opset_imports.get("", opset)):
        raise BuildError(
            f"{exporter} wrote opset {written}, as it cannot write opset {opset} here."
        )
    make_standard(model, exporter, opset)
    common.RemoveInitializersFromInputsPass()(model)
    found = {value.name: value for value in graph.inputs}
    if found.keys() - set(aliases) or len(graph.outputs) != len(outputs):
        raise BuildError(
            f"{exporter} wrote {len(found)} inputs and {len(graph.outputs)} outputs, and the model "
            f"has {len(inputs)} and {len(outputs)}."
        )
    editor, wanted = Editor(model), {*outputs, *(spec.name for spec in inputs)}
    for scope in model.graphs():
        made = (value for node in scope for value in node.outputs)
        for value in [*scope.initializers.values(), *scope.inputs, *made]:
            if value.name in wanted:
                value.name = editor.name(f"{value.name}_inner")
    graph.inputs.clear()
    for alias, spec in zip(aliases, inputs, strict=True):  # An exporter drops an unused input.
        value = found.get(alias) or ir.val(alias, ir.DataType.from_numpy(np.dtype(spec.dtype)))
        value.name, value.shape = spec.name, _shape(value, spec, job)
        graph.inputs.append(value)
    for index, name in enumerate(outputs):
        value = graph.outputs[index]
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.val(name, value.dtype, value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=editor.name(name)))
            graph.outputs[index] = value = copy
        value.name = name
    model.ir_version = max(model.ir_version, 4)


def _shape(value: ir.Value, spec: TensorSpec, job: ExportJob) -> ir.Shape:
    axes = job.axes[spec.name]
    for index, (asked, written) in enumerate(zip(axes, value.shape or axes, strict=True)):
        if asked is None and isinstance(written, int) and written >= 0:
            raise BuildError(
                f"{job.exporter} fixed axis {index} of input {spec.name!r} at {written}, as the "
                "model's code depends on that size. Keep `int()`, `len()` and `if` away from it, "
                "or give the axis one size."
            )
    symbols = (symbol if isinstance(symbol, str) else None for symbol in spec.shape)
    return ir.Shape([symbol if n is None else n for n, symbol in zip(axes, symbols, strict=True)])


def make_standard(model: ir.Model, exporter: str, opset: int | None) -> None:
    """Leave only what the graph's opset has, or what the user has to give a function for."""
    _refuse_invalid_operators(model, exporter)
    _apply_marks(model)
    _admit_newer_operators(model, opset)


def _apply_marks(model: ir.Model) -> None:
    """Name the nodes between two marks so that they stay wide, and make the marks harmless."""
    marks = [node for node in model.graph.all_nodes() if node.domain == MARKS]
    pending = [node for node in marks if node.op_type == "End"]
    while pending:
        node = pending.pop()
        if WIDE not in str(node.name):
            node.name = f"{node.name}{WIDE}{node.op_type}"
            ends_here = node.op_type in ("Start", "Shape")
            pending += () if ends_here else node.predecessors()
    for node in marks:
        node.domain, node.op_type = "", "Identity"
    model.opset_imports.pop(MARKS, None)


def _admit_newer_operators(model: ir.Model, opset: int | None) -> None:
    """Raise the opset for an operator that it lacks, such as DeformConv."""
    written = model.opset_imports.get("", 0)
    for operator in sorted({node.op_type for node in model.graph.all_nodes() if not node.domain}):
        needed = _first_opsets()[operator]
        if needed > written and opset:
            raise InputError(f"{operator} needs opset {needed}. Raise --opset, or leave it out.")
        if needed > written:
            raise_opset(model, needed, operator)


@functools.cache
def _first_opsets() -> dict[str, int]:
    schemas = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: -s.since_version)
    return {schema.name: schema.since_version for schema in schemas if not schema.domain}


def _refuse_invalid_operators(model: ir.Model, exporter: str) -> None:
    # tf2onnx, for one, copies an operator that it cannot convert, and reports success.
    invalid = {
        node.op_type: node.name
        for node in model.graph.all_nodes()
        if not node.domain and not onnx.defs.has(node.op_type)
    }
    if invalid:
        listed = ", ".join(f"{operator} (node {name!r})" for operator, name in invalid.items())
        raise BuildError(f"{exporter} has no ONNX form for {listed}.")
