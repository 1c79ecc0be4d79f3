"""Where a model's one input has its channels, and how large a picture it takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtsmith.core.shapes import LARGEST_SIZE, Profile, Range
from trtsmith.core.tensors import TensorSpec, quoted
from trtsmith.errors import InputError

_MOST_CHANNELS, _MANY_BATCHES = 16, 16


@dataclass(frozen=True)
class Layout:
    spec: TensorSpec
    channels_last: bool
    channels: int | None
    optimal: tuple[int | None, ...]  # The sizes of the other axes, but for the batch.
    batch: int
    sides: tuple[Range, ...]  # Their ranges. One from 0 stands for any size.
    least_batch: int
    largest_batch: int

    @classmethod
    def of(
        cls, specs: Sequence[TensorSpec], profiles: Sequence[Profile], ranks: Sequence[int]
    ) -> "Layout":
        if len(specs) != 1 or len(specs[0].shape) not in ranks:
            described = quoted(f"{spec.name} {spec.shape}" for spec in specs)
            raise InputError(
                f"These files suit a model with one input of {' or '.join(map(str, ranks))} axes, "
                f"and this one takes {described}. Save its inputs in an .npz."
            )
        (spec,) = specs
        axes = [size if isinstance(size, int) else None for size in spec.shape]
        best = list(axes)
        for index, axis in enumerate(profiles[0][spec.name] if profiles else ()):
            if len({size for profile in profiles for size in profile[spec.name][index]}) == 1:
                axes[index] = axis.min
            best[index] = axes[index] or (axis.opt if axis.min else None)
        last = (axes[-1] or np.inf) < (axes[1] or np.inf) and (axes[-1] or 0) <= _MOST_CHANNELS
        sides = slice(1, -1) if last else slice(2, None)
        channels = axes[-1 if last else 1]
        given = profiles[0][spec.name] if profiles else [Range(0, 1, LARGEST_SIZE)] * len(axes)
        ranges = [Range.fixed(n) if n else own for n, own in zip(axes, given, strict=True)]
        return cls(
            spec,
            last,
            channels,
            tuple(best[sides]),
            best[0] or 1,
            tuple(ranges[sides]),
            ranges[0].min,
            ranges[0].max,
        )

    def for_many(self, count: int) -> "Layout":
        """So many pictures may be worth the range's largest batch, if all have one size."""
        is_fixed = all(side.min == side.max for side in self.sides)
        is_worth = is_fixed and count >= _MANY_BATCHES * self.largest_batch
        return replace(self, batch=self.largest_batch) if is_worth else self

    def arranged(self, samples: np.ndarray) -> np.ndarray:
        """Move the channels, which come last, to where the model has them."""
        return samples if self.channels_last else np.moveaxis(samples, -1, 1)
