"""Aims a graph at a named version of TensorRT, for trtexec on another machine."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from trtsmith.compile.parser_gaps import lacking, newest_opset
from trtsmith.core import commands
from trtsmith.core.tensors import some_names
from trtsmith.errors import BuildError, InputError
from trtsmith.formats.options.commands import GraphSpec
from trtsmith.formats.records import Repair
from trtsmith.formats.tensorrt_versions import Version
from trtsmith.frontends.sources.opening import recognise
from trtsmith.graph.passes import Context, operator_of
from trtsmith.graph.tidy import tidy
from trtsmith.passes.lowerings.applying import lower
from trtsmith.passes.repairs.checking import check_repair
from trtsmith.prepare.lowering import NAME, ROUNDS
from trtsmith.prepare.repair import PreparedModel
from trtsmith.publish.results import ExportResult


def with_fitting_options(spec: GraphSpec, version: Version, source: Any) -> GraphSpec:
    """Export at an opset that the version reads, and refuse a precision that needs a later one."""
    if not (opset := newest_opset(version)):
        return spec
    if spec.resample == "bicubic" and any(side.min != side.max for side in spec.frames or ()):
        raise InputError(
            f"A bicubic filter for frames of any size needs INT64, which TensorRT "
            f"{spec.for_tensorrt} lacks. Give --frames one size, or use --resample bilinear."
        )
    if spec.precision not in ("fp32", "fp16"):
        raise InputError(
            f"{spec.precision} needs a later opset than TensorRT {spec.for_tensorrt} reads. "
            "Use fp16 or fp32."
        )
    if isinstance(recognise([source], spec)[0], Path):  # An ONNX file has its own.
        return spec
    return replace(spec, opset=spec.opset or opset - (version < (8, 6)))  # 17 has LayerNorm.


def aim_at(model: PreparedModel, version: Version) -> PreparedModel:
    """Lower what the version lacks, and refuse what is left."""
    graph, title, repairs = model.graph, "TensorRT {}.{}".format(*version), []
    for _ in range(ROUNDS):
        if not (nodes := lacking(graph, version)):
            break
        edit = lower(graph, Context({str(node.name) for node in nodes}, model.reference.profiles))
        graph, done = edit.model, edit.changes
        if not done:
            break
        words = f"{title} lacks {some_names(each.operator for each in done)}"
        notes = dict.fromkeys(note for each in done for note in each.notes)
        repairs.append(Repair(NAME, " ".join([f"{words}, so other operators stand in.", *notes])))
    if nodes := lacking(graph, version):
        listed = some_names(f"{node.name} ({operator_of(node)})" for node in nodes)
        raise BuildError(f"{title} cannot take {listed}. Change those, or aim at a later version.")
    if (opset := newest_opset(version)) and graph.opset_imports.get("", 0) > opset:
        graph = _at_opset(graph, opset, title)
        repairs.append(Repair("opset", f"The graph is converted to opset {opset}, for {title}."))
    if repairs and model.runnable:
        check_repair(model.graph, graph, repairs, model.reference)
    return replace(model, graph=graph, repairs=(*model.repairs, *repairs))


def _at_opset(model: ir.Model, opset: int, title: str) -> ir.Model:
    try:
        return tidy(
            ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
        )
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError) as error:
        raise BuildError(
            f"{title} reads opsets up to {opset}, and onnx cannot convert this graph to that: "
            f"{str(error).rpartition('failed: ')[2]}. Export the model at opset {opset} or below."
        ) from error


def require_opset(graph: ir.Model, version: Version, precision: str) -> None:
    """Refuse a graph whose precision has raised its opset again, as FP16 does beside Q/DQ."""
    if (limit := newest_opset(version)) and graph.opset_imports.get("", 0) > limit:
        raise BuildError(
            f"In {precision} this model needs a later opset than TensorRT {version[0]} reads. "
            "Export it in fp32, and give trtexec --fp16."
        )


def trtexec_notes(result: ExportResult, version: Version) -> Iterator[str]:
    """Yield the command that builds the graph there, and what that leaves unchecked."""
    words = ["trtexec", f"--onnx={result.path.name}", f"--saveEngine={result.path.stem}.engine"]
    if version >= (10, 0):
        words += ["--noTF32", *["--stronglyTyped"] * (version < (11, 0))]
    elif result.precision == "fp16":
        words.append("--fp16")
        yield "TensorRT 8 chooses types itself, so the nodes that are kept in FP32 may not stay so."
    dynamic = [s.name for s in result.inputs if not all(isinstance(n, int) for n in s.shape)]
    for index, which in enumerate(("min", "opt", "max") if dynamic else ()):
        sizes = ("x".join(str(axis[index]) for axis in result.profiles[0][n]) for n in dynamic)
        named = (f"'{n}'" if ":" in n else n for n in dynamic)
        words.append(f"--{which}Shapes={','.join(map(':'.join, zip(named, sizes, strict=True)))}")
    yield f"No TensorRT has seen this graph. Build it with: {commands.join(words)}"
