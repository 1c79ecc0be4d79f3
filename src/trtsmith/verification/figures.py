"""Measures how far a result is from its reference, for each sample."""

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtsmith.core.arrays import is_float
from trtsmith.verification.blocks import blocks, sum_along
from trtsmith.verification.channel_errors import ChannelErrors
from trtsmith.verification.limits import FEW_VALUES, LEAST_VALUES
from trtsmith.verification.scales import Scales

_LEAST_SHARE = 1e-5  # FP16 keeps two digits of a probability of this size.
_BY_SAMPLE = "errors", "channel_errors", "centred_errors", "log_errors", "row_errors"


@dataclass(frozen=True)
class Figures:
    """The first five have an entry for each sample."""

    errors: np.ndarray
    channel_errors: np.ndarray  # Of the channels that are far smaller than the rest.
    centred_errors: np.ndarray  # Without an offset that a whole row shares.
    log_errors: np.ndarray  # Of the logarithms, where the values sum to 1.
    row_errors: np.ndarray  # Of the worst row along the last axis, where there are several.
    max_absolute: float
    max_relative: float  # Over the elements whose reference is not zero.
    products: np.ndarray  # out.out, out.ref and ref.ref
    nan: int
    inf: int
    misplaced: int  # The NaN and Inf that only one side has.

    @property
    def cosine(self) -> float:
        out, both, ref = self.products
        return float(both / math.sqrt(out * ref)) if out and ref else float(out == ref)

    @classmethod
    def joined(cls, parts: Sequence["Figures"]) -> "Figures":
        ways: dict[str, Any] = dict(max_absolute=max, max_relative=max)  # noqa: C408
        ways |= dict.fromkeys(_BY_SAMPLE, np.concatenate)
        return cls(
            **{key: ways.get(key, sum)([vars(p)[key] for p in parts]) for key in vars(parts[0])}
        )

    @classmethod
    def merged(cls, parts: Sequence["Figures"], how: Callable[[Any], np.ndarray]) -> "Figures":
        """Return the first, with `how` applied to the list of each figure of the samples."""
        merged: dict[str, Any] = {key: how([vars(p)[key] for p in parts]) for key in _BY_SAMPLE}
        return replace(parts[0], **merged)


def has_rows(shape: tuple[int, ...]) -> bool:
    """Tell whether each sample, along axis 0, has several rows that are long enough to judge."""
    return len(shape) > 2 and shape[-1] >= LEAST_VALUES and math.prod(shape[1:-1]) > 1


def measure(
    output: np.ndarray,
    reference: np.ndarray,
    scales: Scales,
    quietness: Any = 1.0,
    logs: bool = False,
) -> Figures:
    """Compare arrays whose samples lie along axis 0.

    A sample's error is ||out - ref|| / ||ref||, but the norm is not taken below a floor: that of a
    typical sample. The more values a sample has, the better its own norm tells its scale, and the
    lower is its floor. `quietness` lowers it further.
    """
    samples, size = len(reference), max(1, math.prod(reference.shape[1:]))
    sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(samples))
    groups = ChannelErrors.of(scales, reference.shape)
    largest, products, counts = np.zeros(2), np.zeros(3), np.zeros(3, int)
    pieces: list[list[np.ndarray]] = []
    with np.errstate(all="ignore"):
        for block in blocks(reference.shape):
            out, ref = output[block].astype(np.float64), reference[block].astype(np.float64)
            if (special := ~np.isfinite(out + ref)).any():
                same = (out == ref) | (np.isnan(out) & np.isnan(ref))
                counts += np.isnan(out).sum(), np.isinf(out).sum(), (special & ~same).sum()
                out[special] = ref[special] = 0
            gap = out - ref
            relative = np.divide(gap, ref, out=np.zeros_like(gap), where=ref != 0)
            largest = np.maximum(largest, [np.abs(gap).max(), np.abs(relative).max()])
            products += np.vdot(out, out), np.vdot(out, ref), np.vdot(ref, ref)
            terms: dict[str, np.ndarray] = {}
            if scales.fill < math.inf:
                fills = np.abs(ref) >= scales.fill
                terms |= {"fill": (gap * fills) ** 2, "filled": (ref * fills) ** 2}
                gap[fills] = ref[fills] = 0
            terms |= {"gap": gap**2, "ref": (squares := ref**2), "ref4": squares**2}
            if has_rows(reference.shape) and is_float(reference.dtype):
                pieces = pieces if block[-1].start else []  # A long row takes several blocks.
                pieces.append([terms["gap"].sum(-1), squares.sum(-1)])
                if block[-1].stop >= (width := reference.shape[-1]):
                    gaps, norms = np.sum(pieces, 0)
                    rows = _ratio(gaps, np.maximum(norms, width * scales.typical**2))
                    worst = rows.reshape(len(rows), -1).max(1)
                    sums["row"][block[0]] = np.maximum(sums["row"][block[0]], worst)
            if scales.spread:
                terms["centred"] = (gap - gap.mean(-1, keepdims=True)) ** 2
            if logs:
                counted = np.maximum(out, ref) > _LEAST_SHARE
                ours, theirs = (np.log(each.clip(0, 1) + _LEAST_SHARE) for each in (out, ref))
                terms |= {
                    "log": counted * (ours - theirs) ** 2,
                    "logs": counted * (theirs**2).clip(1),
                }
            if reference.dtype.kind in "biu":
                unequal = output[block] != reference[block]
                terms |= {"unequal": unequal, "nonzero": unequal | (ref != 0)}
            for key, values in terms.items():
                sums[key][block[0]] += sum_along(values, 0)
            for group in groups:
                group.add(block, gap, terms["gap"], squares)
        telling = _ratio(sums["ref"] ** 2, sums["ref4"])  # How many values carry the norm.
        own = np.clip((FEW_VALUES / telling) ** 2, scales.least_floor, 1)
        floor = scales.typical * own * quietness
        errors = np.sqrt(_ratio(sums["gap"], np.maximum(sums["ref"], size * floor**2)))
        errors = np.maximum(errors, np.sqrt(_ratio(sums["fill"], sums["filled"])))
        if reference.dtype.kind in "biu":  # Ids are equal or wrong. 8-bit values may be pixels.
            share = _ratio(sums["unequal"], np.maximum(sums["nonzero"], scales.nonzero))
            pixels = reference.dtype.itemsize == 1 and reference.dtype.kind != "b"
            errors = np.minimum(errors, share) if pixels else share
        channel_errors = np.max([np.zeros(samples), *(g.errors(sums["gap"]) for g in groups)], 0)
        centred = np.sqrt(_ratio(sums["centred"], size * scales.spread**2))
        logarithms = np.sqrt(_ratio(sums["log"], sums["logs"]))
    (absolute, most_relative), (nan, inf, misplaced) = largest.tolist(), counts.tolist()
    return Figures(
        errors,
        channel_errors,
        centred,
        logarithms,
        np.sqrt(sums["row"]),
        absolute,
        most_relative,
        products,
        nan,
        inf,
        misplaced,
    )


def _ratio(part: Any, whole: Any) -> np.ndarray:
    """Divide, with 0 for 0 / 0."""
    return np.where(np.equal(part, 0), 0.0, np.divide(part, whole))
