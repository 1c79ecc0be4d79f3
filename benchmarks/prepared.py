"""The first stages of a build, for benchmarks and tests that go on from there by themselves."""

from pathlib import Path
from typing import Any

from trtsmith.core.shapes import resolve_profiles
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.frontends.sources.onnx_file import OnnxFile
from trtsmith.optimize.calibration import calibrate
from trtsmith.passes.precision.calibration import Calibration
from trtsmith.prepare.export import first_faithful_export
from trtsmith.prepare.repair import PreparedModel, repair
from trtsmith.prepare.samples import choose_samples, open_data


def prepare(path: Path, **options: Any) -> tuple[PreparedModel, Calibration | None, BuildSpec]:
    source, spec = OnnxFile(path), BuildSpec(**options)
    profiles = resolve_profiles(source.inputs, spec.shapes, spec.batch)
    samples = choose_samples(open_data(spec, spec.for_files), source, profiles, spec)
    model = repair(first_faithful_export(source, profiles, samples, spec), spec)
    return model, calibrate(model, samples, spec), spec
