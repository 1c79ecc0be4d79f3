"""A source made ready for converting: its ranges, its tidy graph, and what results are held to."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.files import PathLike, existing_file
from trtsmith.core.shapes import corner, parse_batches, resolve_profiles
from trtsmith.core.tensors import as_names
from trtsmith.core.values import ranges_seen
from trtsmith.data import samples as real
from trtsmith.data.noise import Noise
from trtsmith.errors import InputError
from trtsmith.graph.describe import output_specs
from trtsmith.graph.limits import check_tensors
from trtsmith.graph.tidy import inferred_shapes
from trtsmith.onnx_runtime.runner import can_run
from trtsmith.onnx_runtime.sessions import Unrunnable
from trtsmith.precision import calibration as calibrations
from trtsmith.precision.histogram import METHODS
from trtsmith.precision.kinds import CALIBRATED, QUANTISED, tolerance_for
from trtsmith.precision.lowering import Lowering
from trtsmith.precision.quantise import activations
from trtsmith.precision.recipe import Recipe
from trtsmith.repairs import repaired
from trtsmith.repairs.checking import check_loops, check_reflections, repair_checked
from trtsmith.sources.rebatched import untraced
from trtsmith.sources.source import Source
from trtsmith.stages.exporting import faithful_graph
from trtsmith.stages.inputs import Inputs
from trtsmith.steps.pixel_inputs import ImageInputs
from trtsmith.verification.independence import samples_are_independent
from trtsmith.verification.reference import Suite

log = logging.getLogger(__name__)

_NOISE_BATCHES = 32
Vet = Callable[[ir.Model], None]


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
    images: ImageInputs = ImageInputs()  # noqa: RUF009
    fp16_io: bool = False


class Task:
    def __init__(self, source: Source, request: Request, vet: Vet | None = None) -> None:
        """`vet` sees the repaired graph, and raises if it cannot be built."""
        self.request, self._vet = request, vet or (lambda _: None)
        self.tolerance = tolerance_for(request.precision, request.tolerance)
        if request.fp16_io and request.precision not in ("fp16", *QUANTISED):
            raise InputError("--fp16-io needs a precision that computes in FP16. Use fp16 or int8.")
        self.batches = parse_batches(request.batches)
        self.profiles = resolve_profiles(source.inputs, request.shapes, request.batch)
        self.values = request.value_ranges(source.inputs)
        log.info("Reading the model")
        self.source = source = untraced(source, self.profiles)
        self.exported = faithful_graph(source, self.profiles, self._make_suite, request.tolerance)
        self.suite = self.exported.suite
        self.runnable = request.reference is None or can_run(self.exported.model)
        self.model, repairs = repair_checked(self.exported.model, self.suite, self.runnable)
        self.repairs = (*source.repairs, *repairs)
        if self.runnable:
            check_reflections(self.model, self.suite)
        if request.data is not None:
            calls = (case.inputs for case in self.suite.cases)
            self.values = ranges_seen(source.inputs, calls) | self.values
        self._vet(self.model)
        if vet and self.runnable:
            check_loops(self.model, self.suite)

    def _make_suite(self, exported: ir.Model) -> Suite:
        request, source, profiles = self.request, self.source, self.profiles
        for profile in profiles:
            check_tensors(inferred_shapes(exported, corner(profile, "max")))
        self.model, unjudged = repaired(exported, profiles)[0], request.unjudged(exported)
        saved = request.saved(source, output_specs(exported), profiles, request.max_samples)
        with contextlib.ExitStack() as stack:
            try:
                reference = None if saved else stack.enter_context(source.runner())
                self.calibration = self._calibration()
            except Unrunnable:
                self._vet(self.model)  # What TensorRT lacks is the more useful thing to hear.
                raise
            suite = Suite(
                reference, profiles, saved or self._judges(), self.batches, request.metrics,
                self.values, unjudged,
            )  # fmt: skip
            self.independent_samples = bool(reference and samples_are_independent(reference, suite))
        return suite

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
        found = calibrations.calibrate(
            Recipe("int8").prepare(self.model),
            self.source.identity,
            self._samples(data),
            self.profiles,
            request.max_samples,
            on_noise=request.data is None,
        )
        return dataclasses.replace(found, preprocessing=request.preprocessing.given())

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
        request = self.request
        start, pins = Recipe(precision, fp16_io=request.fp16_io), as_names(request.keep_wide)
        lowering = Lowering(
            self.model, start, self.suite, pins, self.calibration, request.calibrator, self.runnable
        )
        lowering.fit(self.tolerance)
        return lowering
