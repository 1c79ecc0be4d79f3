from dataclasses import replace
from pathlib import Path
from typing import Any

from trtsmith.api.generating import make_bundle
from trtsmith.compile.parser_gaps import wide_nodes
from trtsmith.core.files import PathLike
from trtsmith.core.staging import Staging
from trtsmith.errors import InputError
from trtsmith.formats.bundle import names_a_bundle
from trtsmith.formats.options.commands import GraphSpec
from trtsmith.formats.options.groups import BundleOptions, refuse_without_bundle
from trtsmith.formats.options.options import takes
from trtsmith.formats.tensorrt_versions import parse_version
from trtsmith.frontends.hub.opening import resolve
from trtsmith.frontends.sources.opening import open_source
from trtsmith.frontends.sources.pixel_inputs import pixel_inputs
from trtsmith.optimize.calibration import calibrate
from trtsmith.optimize.driver import Driver
from trtsmith.optimize.search import find_graph
from trtsmith.prepare.export import first_faithful_export
from trtsmith.prepare.repair import repair
from trtsmith.prepare.samples import choose_samples, open_data
from trtsmith.prepare.steps import surround
from trtsmith.publish.files import publish_graph, reserve_outputs
from trtsmith.publish.for_trtexec import aim_at, require_opset, trtexec_notes, with_fitting_options
from trtsmith.publish.results import ExportResult


@takes(GraphSpec)
def export(source: Any, output: PathLike, **options: Any) -> ExportResult:
    """Do as `build` does, but stop at the verified ONNX graph. It needs no TensorRT."""
    if names_a_bundle(output):
        return make_bundle(source, Path(output), GraphSpec.of(options), export)
    refuse_without_bundle(spec := GraphSpec.of(options), BundleOptions)
    source, spec = resolve(source, spec)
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
        wide = wide_nodes(model.graph, version, spec.precision)
        fitted = find_graph(Driver(model, spec), spec.precision, calibration, wide)
        if version:
            require_opset(fitted.outcome.graph, version, spec.precision)
        result = publish_graph(model, fitted, calibration, outputs, spec)
    aimed = trtexec_notes(result, version) if version else ()
    return replace(result, notes=(*result.notes, *aimed))
