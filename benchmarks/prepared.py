"""The first stages of a build, for benchmarks and tests that go on from there by themselves."""

from pathlib import Path
from typing import Any

from trtsmith.core.shapes import resolve_profiles
from trtsmith.precision.calibration import Calibration
from trtsmith.sources.onnx_file import OnnxFile
from trtsmith.spec.commands import BuildSpec
from trtsmith.stages.calibrating import calibrate
from trtsmith.stages.exporting import first_faithful_export
from trtsmith.stages.repairing import PreparedModel, repair
from trtsmith.stages.sampling import choose_samples, open_data


def prepare(path: Path, **options: Any) -> tuple[PreparedModel, Calibration | None, BuildSpec]:
    source, spec = OnnxFile(path), BuildSpec(**options)
    profiles = resolve_profiles(source.inputs, spec.shapes, spec.batch)
    samples = choose_samples(open_data(spec, spec.for_files), source, profiles, spec)
    model = repair(first_faithful_export(source, profiles, samples, spec), spec)
    return model, calibrate(model, samples, spec), spec
