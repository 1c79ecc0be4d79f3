"""A source made ready for converting: its ranges, its tidy graph, and what results are held to."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtsmith.errors import InputError
from trtsmith.files import PathLike, existing_file
from trtsmith.graph.images import ImageInputs
from trtsmith.jobs.exporting import faithful_graph
from trtsmith.jobs.inputs import Inputs
from trtsmith.measure.independence import samples_are_independent
from trtsmith.measure.suite import Suite
from trtsmith.precision import calibration as calibrations
from trtsmith.precision.histogram import METHODS
from trtsmith.precision.kinds import CALIBRATED, QUANTISED, tolerance_for
from trtsmith.precision.lowering import Lowering
from trtsmith.precision.quantise import activations
from trtsmith.precision.recipe import Recipe
from trtsmith.samples import real
from trtsmith.samples.noise import Noise
from trtsmith.shapes import corner, parse_batches, resolve_profiles
from trtsmith.sources.source import Source
from trtsmith.tensors import Arrays

log = logging.getLogger(__name__)

_NOISE_BATCHES = 32


@dataclass(frozen=True, kw_only=True)
class Request(Inputs):
    """The options that `build` and `export` share. They are described at `export`."""

    precision: str
    max_samples: int = real.MAX_SAMPLES
    tolerance: float | None = None
    metrics: Mapping[str, str] | None = None
    keep_wide: str | Sequence[str] = ()
    calibrator: str | None = None
    calibration: PathLike | None = None
    save_calibration: PathLike | None = None
    calibrate_on_noise: bool = False
    uint8_images: str | Sequence[str] = ()
    mean: Any = None
    std: Any = None
    fp16_io: bool = False

    @property
    def images(self) -> ImageInputs:
        return ImageInputs.parse(self.uint8_images, self.mean, self.std)


class Task:
    def __init__(self, source: Source, request: Request) -> None:
        self.source, self.request = source, request
        self.tolerance = tolerance_for(request.precision, request.tolerance)
        if request.fp16_io and request.precision not in ("fp16", *QUANTISED):
            raise InputError("--fp16-io needs a precision that computes in FP16. Use fp16 or int8.")
        self.batches = parse_batches(request.batches)
        self.profiles = resolve_profiles(source.inputs, request.shapes, request.batch)
        log.info("Reading the model")
        with source.runner() as reference:

            def make_suite(model: ir.Model) -> Suite:
                self.model = model
                self.calibration = self._calibration()
                return Suite(
                    reference, self.profiles, self._judges(), self.batches, request.metrics
                )

            self.exported = faithful_graph(source, self.profiles, make_suite, request.tolerance)
            self.model, self.suite = self.exported.model, self.exported.suite
            self.independent_samples = samples_are_independent(reference, self.suite)

    def _samples(self, data: Any) -> Iterator[Arrays]:
        return real.read_samples(data, self.source.inputs, self.profiles)

    def _judges(self) -> Sequence[Arrays] | Noise:
        request, calibration = self.request, self.calibration
        if calibration and not calibration.on_noise:
            return calibration.judges
        return real.samples_or_noise(
            request.data, self.source.inputs, self.model, self.profiles, request.max_samples
        )

    def _calibration(self) -> calibrations.Calibration | None:
        request = self.request
        if request.calibrator not in (None, *METHODS):
            raise InputError(
                f"{request.calibrator!r} is not a calibrator. Choose from {', '.join(METHODS)}."
            )
        asked = request.calibration or request.save_calibration or request.calibrate_on_noise
        if request.precision not in (*CALIBRATED, "auto"):
            if asked or request.calibrator:
                raise InputError(
                    f"{request.precision} needs no calibration. "
                    "Drop those options, or use --precision int8, fp8 or auto."
                )
            return None
        if request.calibration:
            return self._saved_calibration(request.calibration)
        data = request.data
        if data is None and request.calibrate_on_noise:
            noise, shapes = Noise(self.source.inputs, self.model), corner(self.profiles[0], "opt")
            data = (noise.draw(shapes) for _ in range(_NOISE_BATCHES))
        if data is None and request.precision == "auto" and not asked:
            return None
        if data is None:
            raise InputError(
                f"{request.precision} needs real samples: ranges taken from noise can be far "
                "off. Give --data or --calibration, use int8-weights, which needs no data, "
                "or insist with --calibrate-on-noise."
            )
        return calibrations.calibrate(
            Recipe("int8").prepare(self.model),
            self.source.identity,
            self._samples(data),
            self.profiles,
            request.max_samples,
            on_noise=request.data is None,
        )

    def _saved_calibration(self, path: PathLike) -> calibrations.Calibration:
        saved = calibrations.load_calibration(existing_file(path, "calibration file"))
        needed = set(activations(Recipe("int8").prepare(self.model)))
        names = {spec.name for spec in self.source.inputs}
        if (
            saved.model_sha256 != self.source.identity
            or any(needed - set(ranges) for ranges in saved.ranges.values())
            or any(set(sample) != names for sample in saved.judges)
        ):
            raise InputError(
                f"The calibration '{path}' is stale: it was made for another model. "
                "Make it again with --data and --save-calibration."
            )
        if self.request.data is not None:
            fingerprint = calibrations.Fingerprint()
            for _ in fingerprint.watch(self._samples(self.request.data)):
                pass
            if fingerprint.hex() != saved.data_sha256:
                raise InputError(
                    f"The calibration '{path}' is stale: it was made from other data. Leave out "
                    "--data to use it as it is, or make it again with --save-calibration."
                )
        return saved

    def lower(self, precision: str) -> Lowering:
        """The narrowest graph of this precision that meets the tolerance on ONNX Runtime."""
        pins = self.request.keep_wide
        pins = [pins] if isinstance(pins, str) else pins
        start = Recipe(precision, fp16_io=self.request.fp16_io)
        lowering = Lowering(
            self.model, start, self.suite, pins, self.calibration, self.request.calibrator
        )
        lowering.fit(self.tolerance)
        return lowering
