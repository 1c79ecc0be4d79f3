from dataclasses import replace
from typing import Any

from trtsmith.compile.parser_gaps import wide_nodes
from trtsmith.core.files import PathLike
from trtsmith.core.staging import Staging
from trtsmith.errors import InputError
from trtsmith.hub.opening import resolve
from trtsmith.sources.opening import open_source
from trtsmith.spec.commands import GraphSpec
from trtsmith.spec.options import takes
from trtsmith.stages.aiming import aim_at, require_opset, trtexec_notes, with_fitting_options
from trtsmith.stages.calibrating import calibrate
from trtsmith.stages.exporting import first_faithful_export
from trtsmith.stages.fitting import check_graph, fit_precision
from trtsmith.stages.publishing import publish_graph, reserve_outputs
from trtsmith.stages.repairing import repair
from trtsmith.stages.results import ExportResult
from trtsmith.stages.sampling import choose_samples, open_data
from trtsmith.stages.surrounding import surround
from trtsmith.steps.pixel_inputs import pixel_inputs
from trtsmith.tensorrt.versions import parse_version


@takes(GraphSpec)
def export(source: Any, output: PathLike, **options: Any) -> ExportResult:
    """Do as `build` does, but stop at the verified ONNX graph. It needs no TensorRT."""
    source, spec = resolve(source, GraphSpec.of(options))
    if version := parse_version(spec.for_tensorrt) if spec.for_tensorrt else None:
        spec = with_fitting_options(spec, version, source)
    if spec.precision == "auto":
        raise InputError("'auto' times engines, so it is for build. Name a precision to export.")
    data = open_data(spec, spec.for_files)
    with (
        open_source(
            source, spec, None if spec.frames else data.inputs, pixel_inputs(spec)
        ) as source,
        Staging(protect=[*source.files, *data.files, *spec.files("read")]) as staging,
    ):
        outputs = reserve_outputs(staging, output, spec)
        source, profiles, data = surround(source, data, spec)
        samples = choose_samples(data, source, profiles, spec)
        model = repair(first_faithful_export(source, profiles, samples, spec), spec)
        model = aim_at(model, version) if version else model
        calibration = calibrate(model, samples, spec)
        fitted = fit_precision(
            model, calibration, spec, spec.precision,
            lambda graph: check_graph(model, graph, spec.allowed_error),
            wide_nodes(model.graph, version, spec.precision),
        )  # fmt: skip
        if version:
            require_opset(fitted.result.graph, version, spec.precision)
        result = publish_graph(model, fitted, calibration, outputs, spec)
    aimed = trtexec_notes(result, version) if version else ()
    return replace(result, notes=(*result.notes, *aimed))
