"""Users' data cut into samples, and samples stacked again at any shape.

A sample holds one row of each input that carries the batch, and a whole value of each other input.
Where rows may affect each other, as steps in time do, it holds all those that came `together`.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays, conform
from trtsmith.core.shapes import Profile, Range, Shapes, batched_inputs
from trtsmith.core.state import feeds_of
from trtsmith.core.tensors import Shape, TensorSpec, defaults_of, held
from trtsmith.errors import ExecutionError, InputError
from trtsmith.formats.options.criteria import SampleLimit

_LEAST_PICTURE = 64
MAX_BYTES, _SMALL_BYTES = 512 << 20, 32 << 20


class Named(Arrays):
    """A sample that can be found in the user's data again."""

    names: Sequence[str] = ()  # Of each row of a fixed batch, but for those that only fill it up.


def row_names(samples: Sequence[Arrays]) -> list[Sequence[str]]:
    return [getattr(each, "names", [f"sample {n}"]) for n, each in enumerate(samples)]


def cut_samples(
    batches: Iterable[Mapping[str, Any]],
    specs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
    together: bool = False,
) -> Iterator[Callable[[], Arrays]]:
    """Yield for each sample a function that reads it, as a copy in the inputs' types.

    Call it before asking for the next, or not at all.
    """
    batched, seen = batched_inputs(profiles), collections.Counter[str]()
    for batch in batches:
        cuts = _cuts(batch, specs, profiles, batched, together)
        if together and _differ(_counts(cuts, batched)):  # Another input has a value for each row.
            cuts = _cuts(batch, specs, profiles, batched, False)
        if _differ(counts := _counts(cuts, batched)):
            listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
            raise InputError(f"The inputs differ in their number of samples: {listed}. Even them.")
        leads = batched or [spec.name for spec in specs if spec.shape or spec.name in counts]
        lead = max((cuts[name] for name in leads), key=lambda cut: cut.count, default=None)
        total, rows = (lead.total, lead.rows) if lead else (1, 1)
        for index in range(max(counts.values(), default=1)):
            own = range(total)[index * rows : (index + 1) * rows]
            yield functools.partial(_read, cuts, index, [_name(batch, r, total, seen) for r in own])
    if not seen:
        raise InputError("The data holds no samples. Give at least one, or leave --data out.")


def _cuts(
    batch: Mapping[str, Any],
    specs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
    batched: Sequence[str],
    together: bool,
) -> dict[str, "_Cut"]:
    return {s.name: _Cut(s, batch[s.name], profiles, s.name in batched, together) for s in specs}


def _counts(cuts: Mapping[str, "_Cut"], batched: Sequence[str]) -> dict[str, int]:
    """Count each input's samples, but for those whose one value serves all."""
    return {name: cut.count for name, cut in cuts.items() if name in batched or cut.count != 1}


def _differ(counts: Mapping[str, int]) -> bool:
    return len(set(counts.values())) > 1


def _name(batch: Mapping[str, Any], row: int, count: int, seen: collections.Counter[str]) -> str:
    """Name a sample. `seen` counts those of each file so far."""
    files, details = getattr(batch, "origins", ()), getattr(batch, "details", ())
    file = files[row if len(files) == count else 0] if files else ""
    which = details[row] if len(details) == count else {"sample": seen[file]}
    seen[file] += 1
    place = next((f"{k} {which[k]}" for k in ("line", "frame", "sample") if k in which), "")
    return " of ".join(filter(None, [place, file and f"'{file}'"]))


def _read(cuts: Mapping[str, "_Cut"], index: int, names: Sequence[str]) -> Arrays:
    sample = Named({each: cut.sample(index) for each, cut in cuts.items()})
    sample.names = names
    return sample


def is_blank(sample: Arrays) -> bool:
    """Tell whether the sample is all zeros, or all of one other value, as an empty picture is."""
    arrays = [array for array in sample.values() if array.size]
    even = all((array == arrays[0].flat[0]).all() for array in arrays)
    return even and (
        sum(array.size for array in arrays) >= _LEAST_PICTURE or not any(map(np.any, arrays))
    )


class _Cut:
    """One input's array, seen as a number of samples."""

    def __init__(
        self,
        spec: TensorSpec,
        array: Any,
        profiles: Sequence[Profile],
        batched: bool,
        together: bool,
    ) -> None:
        rank, given = len(spec.shape), tuple(array.shape)
        fixed = [_fixed_size([p[spec.name][axis] for p in profiles]) for axis in range(rank)]
        self._spec, self._stacked = spec, array.ndim == rank + 1 and not batched
        if array.ndim == rank + 1 and batched:
            array = np.asarray(array).reshape(-1, *given[2:])
        elif array.ndim == rank - 1 and (batched or fixed[0] == 1):
            array = np.asarray(array)[None]
        shape = array.shape[self._stacked :]
        if len(shape) != rank or any(
            size not in (None, found) for size, found in zip(fixed[1:], shape[1:], strict=True)
        ):
            wanted = ", ".join(["samples", *(str(size or "any") for size in fixed[1:])][:rank])
            raise InputError(
                f"The data for input {spec.name!r} has shape {given}, but the model takes "
                f"({wanted}). Check its size and the order of its axes."
            )
        self._array = array
        self._rows = 1 if batched or self._stacked else fixed[0] if rank else None
        if batched and together:  # A call that is too long is cut into the longest that fit.
            rows = given[-rank] if len(given) >= rank else 1
            self._rows = max(1, min(rows, max(p[spec.name][0].max for p in profiles)))
        self.count = math.ceil(len(array) / self._rows) if self._rows else 1
        self.rows, self.total = (self._rows, len(array)) if self._rows else (1, 1)

    def sample(self, index: int) -> np.ndarray:
        value = self._array
        if self._rows:
            start = index % self.count * self._rows
            value = value[start : start + self._rows]
            value = value[0] if self._stacked else fit(value, (self._rows, *value.shape[1:]))
        return np.array(conform(self._spec, value), order="C")


def _fixed_size(ranges: Sequence[Range]) -> int | None:
    sizes = {size for axis in ranges for size in axis}
    return sizes.pop() if len(sizes) == 1 else None


def with_real_caches(
    samples: Sequence[Arrays],
    specs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
    run: Callable[[Arrays], Arrays],
) -> Sequence[Arrays]:
    """Give each sample whose key-value cache is empty the one that the sample before it leaves."""
    feeds = {name: each.fed_by for name, each in defaults_of(specs).items() if each.fed_by}

    def continued(sample: Arrays, before: Arrays) -> Arrays:
        if any(sample[name].size for name in feeds):
            return sample
        shapes = nearest_shapes(before, profiles, 1)
        outputs = run(stack([before], 0, shapes, batched_inputs(profiles)))
        return sample | {name: outputs[feeds[name]][: len(sample[name])] for name in feeds}

    return [continued(s, samples[i - 1]) for i, s in enumerate(samples)] if feeds else samples


def with_real_state(
    samples: Iterable[Arrays],
    specs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
    run: Callable[[Arrays], Arrays],
) -> Iterator[Arrays]:
    """Give each sample the state that those before it leave. A sequence that fails starts again."""
    feeds, state = feeds_of(held(specs)), Arrays()
    for sample in samples:
        yield (sample := sample | state)
        shapes = nearest_shapes(sample, profiles, 1)
        try:
            outputs = run(stack([sample], 0, shapes, batched_inputs(profiles)))
            state = {name: outputs[output] for name, output in feeds.items()}
        except ExecutionError:
            state = {}


def room_for(sample: Arrays, limit: SampleLimit) -> int:
    """How many samples of this size are kept."""
    size = max(1, sum(array.nbytes for array in sample.values()))
    return max(1, min(limit.usual, MAX_BYTES // size), min(limit.if_small, _SMALL_BYTES // size))


def fit(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Crop each axis that is too long, and repeat each that is too short."""
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            if not array.shape[axis]:
                raise InputError(f"A sample of shape {array.shape} is empty. Remove it.")
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def stack(samples: Sequence[Arrays], start: int, shapes: Shapes, batched: Sequence[str]) -> Arrays:
    """Inputs of the given shapes, from the samples at `start` and after, wrapping around."""
    inputs = {}
    for name, shape in shapes.items():
        if name in batched and shape[0]:
            rows = (samples[(start + row) % len(samples)][name] for row in range(shape[0]))
            inputs[name] = np.concatenate([fit(row, (1, *shape[1:])) for row in rows])
        else:
            inputs[name] = fit(samples[start % len(samples)][name], shape)
    return inputs


def nearest_shapes(sample: Arrays, profiles: Sequence[Profile], largest_batch: int) -> Shapes:
    """The shapes in range that change the sample least. One row gets a batch near the optimum."""
    batched = batched_inputs(profiles)
    rows = len(sample[batched[0]]) if batched else 1

    def within(profile: Profile) -> Shapes:
        lead = profile[batched[0]][0] if batched else None
        return {
            name: tuple(
                max(axis.min, min(axis.max, rows) if rows > 1 else min(axis.opt, largest_batch), 1)
                if axis == lead and (index == 0 or name not in batched)  # A state, say.
                else max(axis.min, min(size, axis.max))
                for index, (axis, size) in enumerate(zip(axes, sample[name].shape, strict=True))
            )
            for name, axes in profile.items()
        }

    def change(shapes: Shapes) -> tuple[bool, bool]:
        loses_rows = any(shapes[name][0] < rows for name in batched)
        return loses_rows, not is_own_size(sample, shapes, batched if rows == 1 else ())

    return min(map(within, profiles), key=change)


def is_own_size(sample: Arrays, shapes: Shapes, batched: Sequence[str]) -> bool:
    return all(
        sample[name].shape[name in batched :] == shape[name in batched :]
        for name, shape in shapes.items()
    )
