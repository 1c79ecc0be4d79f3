"""The precisions, and the error that each is allowed by default."""

TOLERANCES = {
    "fp32": 2e-3,
    "fp16": 1e-2,
    "bf16": 5e-2,
    "int8-weights": 5e-2,
    "int8": 1e-1,
    "fp8": 1e-1,
    "auto": 1e-2,
}
# For an FP32 engine whose TensorRT insists on TF32, which keeps no more digits than FP16.
TF32_TOLERANCE = 2e-2
TF32_NOTE = (
    "This engine computes FP32 products in TF32, which keeps about three digits, so its default "
    f"tolerance is {TF32_TOLERANCE:g}. TensorRT proper, without --tf32, computes true FP32."
)
RESOLUTIONS = {"fp16": 2**-11, "bf16": 2**-8}  # The relative error of a single rounding.
QUANTISED = ("int8", "fp8", "int8-weights")
CALIBRATED = ("int8", "fp8")
CALIBRATORS = ("minmax", "percentile", "entropy")


def engine_tolerance(precision: str, flavour: str, tf32: bool) -> float | None:
    """Return the default tolerance of an engine that runs, where it is not its precision's."""
    return TF32_TOLERANCE if precision == "fp32" and (tf32 or flavour == "rtx") else None


def mix_in_words(precision: str, narrow_share: float | None) -> str:
    """Name a precision, with its share of the arithmetic unless that is about all of it."""
    if not narrow_share or narrow_share >= 0.99:
        return precision
    return f"mixed precision, {narrow_share:.1%} {precision}"
