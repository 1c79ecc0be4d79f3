"""Runs the source at the shapes and on the samples that a result must get right."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtsmith.core.arrays import Arrays, digest_of
from trtsmith.core.progress import advance
from trtsmith.core.resources import free_memory
from trtsmith.core.shapes import LARGEST_SIZE, Profile, Shapes, admits, batched_inputs, corner
from trtsmith.core.state import feeds_of
from trtsmith.core.values import ValueRanges, may_be_shape, values_at
from trtsmith.errors import ExecutionError, InputError
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data import points
from trtsmith.tasks.data import samples as real
from trtsmith.tasks.data.limits import MAX_ARRAY_BYTES
from trtsmith.tasks.data.noise import Noise
from trtsmith.verification import scales
from trtsmith.verification.cases import ORDERS, SAMPLES, BatchAxes, Call, Case, first_of_each_shape
from trtsmith.verification.independence import axes_by_size, independent_axes
from trtsmith.verification.limits import LEAST_VALUES
from trtsmith.verification.sequences import sequence_of

log = logging.getLogger(__name__)

_COPIES = 3  # Checking a call takes about this many times its inputs and outputs.
_SMALL_CALL = 1 << 20  # Bytes. The source runs such a call itself.
_DISTINCT_BYTES, _LEAST_DISTINCT = 16 << 20, 3  # What a large batch holds before it repeats itself.
# Tokens take few bytes and much work. A batch of more rows and tokens repeats so many texts.
_MANY_ROWS, _MANY_TOKENS, _DISTINCT_TEXTS = 32, 2048, 7
_LONGEST, _SHORTEST, _SEQUENCE_BYTES = 32, 4, 256 << 20  # Of the calls that feed the state back.


@dataclass(frozen=True)
class Recording:
    cases: tuple[Case, ...]
    axes: BatchAxes
    independent: bool
    resized: bool  # Whether real samples were cropped or repeated.
    notes: tuple[str, ...]
    joins: bool = False  # Whether any samples of one size may be joined to a batch.
    names: Sequence[Sequence[str]] = ()  # Of each real sample's rows.
    whole_calls: bool = False  # Whether whole calls took the place of the samples.


class Recorder:
    def __init__(
        self,
        source: Runner,
        profiles: Sequence[Profile],
        samples: Sequence[Arrays] | Noise,
        values: ValueRanges | None = None,
        whole_calls: Callable[[], Sequence[Arrays]] = tuple,
    ) -> None:
        """`whole_calls` take the place of the samples, unless those prove independent."""
        self._source, self._values, self._whole_calls = source, values or {}, whole_calls
        self._noise = samples if isinstance(samples, Noise) else None
        self._samples: Sequence[Arrays] = () if isinstance(samples, Noise) else samples
        self._profiles, self._batched = profiles, batched_inputs(profiles)
        self._cases, self._notes = list[Case](), list[str]()
        self._next_sample, self._seen_whole, self._resized = 0, set[int](), False
        self._growth = 1.0  # A call's bytes with its outputs, for each byte of its inputs.
        self._most_taken = 0  # The bytes of the inputs that it was measured on.
        self._axes: BatchAxes | None = None  # Known once the samples are proven independent.
        self._joins = False  # Whether large batches are made of samples that ran apart.
        self._answered: dict[tuple, list[Call]] = {}  # Single samples, by their shapes.
        self._checked: set[Call] = set()
        self._numbers = itertools.count()  # Of noise.
        self._rows_of = _row_numbers(self._samples)

    def record(
        self,
        batches: Sequence[int] = (),
        doubtful: Sequence[Shapes] = (),
        sizes: Sequence[Shapes] = (),
    ) -> Recording:
        """Run the source. Of the `doubtful` shapes, those that it can take are checked too."""
        log.info("Running the source for reference")
        specs, profiles, cases = self._source.inputs, self._profiles, self._cases
        wanted = points.check_points(specs, profiles, batches, bool(self._values), sizes)
        doubtful = [s for s in doubtful if any(admits(profile, s) for profile in profiles)]
        self._require_room(wanted)
        with contextlib.suppress(ExecutionError):  # The required shapes will say what is wrong.
            self._probe(doubtful)
        calls = self._whole_calls() if self._batched and self._axes is None else ()
        if calls:
            self._samples, self._batched = calls, []
            # A lone number would stand for a sample that has several rows of its own.
            self._rows_of = [2 * each for each in _row_numbers(calls)]
        self._require_room(wanted)
        for done, point in enumerate(wanted):
            advance(log, done, len(wanted))
            self._add_point(point)
            self._require_room(wanted)
        for shapes in doubtful:
            self._try(shapes, whole=True)
        for profile in profiles:
            orders = points.Orders(specs, profile, with_batch=self._axes is None)
            for shapes in orders.lacking(lambda: [case.shapes for case in cases]):
                self._try(shapes, label=ORDERS)
        while self._noise and self._too_few_rows():
            cases.append(Case(SAMPLES, [self._call(SAMPLES, cases[0].shapes)]))
        cases += self._remaining()
        self._add_sequences()
        axes = self._axes or axes_by_size([case.parts[0] for case in cases], profiles)
        independent, notes = self._axes is not None, tuple(self._notes)
        names = real.row_names(self._samples)
        return Recording(
            tuple(cases), axes, independent, self._resized, notes, self._joins, names, bool(calls)
        )

    def _add_sequences(self) -> None:
        """Feed the state back: for long at the first shape, and once at each other."""
        given, feeds = self._cases[0].parts[0].outputs, feeds_of(self._source.inputs)
        if not (specs := [s for s in self._source.inputs if feeds.get(s.name) in given]):
            return
        shaped = first_of_each_shape(case for case in self._cases if not case.for_engines)
        for case in shaped:
            room = int(_SEQUENCE_BYTES / max(self._bytes(case.shapes), 1))
            length = min(_LONGEST, max(_SHORTEST, room)) if case is shaped[0] else 2
            step = functools.partial(self._step, case)
            self._cases += (found := sequence_of(step, specs, length))
            if case is shaped[0] and len(found) > 1:
                self._notes.append(f"The state was fed back over {len(found)} calls.")
            if case is shaped[0] and len(found) < length:
                self._notes.append(
                    f"The source fails or overflows in call {len(found) + 1} of a sequence, so no "
                    "longer one was checked. If the inputs are at fault, give others with --data."
                )

    def _step(self, like: Case, number: int, state: Arrays) -> Call:
        rows, total = max(self._rows(like.shapes), 1), len(self._samples)
        indices = [(number * rows + row) % total for row in range(rows if total else 0)]
        return self._call(like.label, like.shapes, indices, state)

    def _probe(self, doubtful: Sequence[Shapes]) -> None:
        """Test on a small batch whether the samples are independent."""
        shapes, names = corner(self._profiles[0], "opt"), self._batched
        if names:
            batch = self._profiles[0][names[0]][0]
            size = max(batch.min, min(batch.max, 3 if self._bytes(shapes) < _SMALL_CALL else 2))
            shapes |= {name: (size, *shapes[name][1:]) for name in names}
        else:
            size = next((shape[0] for shape in shapes.values() if shape), 0)
            names = [name for name, shape in shapes.items() if shape[:1] == (size,)]
        if size < 2:
            return
        indices = self._take(self._rows(shapes), shapes)
        call = self._call("opt", shapes, indices)
        self._axes = independent_axes(self._source, call, names)
        if self._axes and not self._batched:
            self._rows_of = _row_numbers(self._samples, names)
        # A doubt about a batch size means that the source may treat it apart.
        sure = (
            all(self._rows(each) in (batch.opt, 2) for each in doubtful) if self._batched else False
        )
        self._joins = bool(self._axes and sure and not self._values) and len(names) == len(shapes)
        if self._joins:
            self._remember(call, indices, shapes)

    def _add_point(self, point: points.Point) -> None:
        refusal = None
        for shapes in point.choices:
            try:
                self._add(point.label, shapes)
                break
            except ExecutionError as error:
                if point.required:
                    shaped = any(map(may_be_shape, self._source.inputs))
                    batched = batched_inputs(self._profiles)
                    raise InputError(
                        f"The source fails at the range's {point.label} shape. {error} "
                        "Change the range, or give real samples with --data."
                        + (" If an input holds a shape, give its --values." if shaped else "")
                        + (" If axis 0 is a batch, say so with --batch." if batched else "")
                    ) from error
                refusal = refusal or error
        if refusal:
            self._notes.append(f"The range holds sizes that the source cannot take. {refusal}")

    def _try(self, shapes: Shapes, whole: bool = False, label: str = "between") -> None:
        if all(case.shapes != shapes or (whole and len(case.parts) > 1) for case in self._cases):
            with contextlib.suppress(ExecutionError):
                self._add(label, shapes, whole)

    def _add(self, label: str, shapes: Shapes, whole: bool = False) -> None:
        rows, size = self._rows(shapes), self._bytes(shapes)
        if self._joins and not whole and self._is_many_texts(shapes):
            self._add_many_texts(label, shapes)
            return
        if whole or not self._joins or size <= _SMALL_CALL or not rows:
            indices = self._take(rows, shapes)
            self._cases.append(Case(label, [self._call(label, shapes, indices)]))
            self._saw(indices, shapes)
            return
        stand_ins = points.apart(self._profiles, shapes) if label == "max" else []
        costly = size > _DISTINCT_BYTES and bool(stand_ins)
        self._cases.append(Case(label, self._parts(shapes), costly))
        for each in stand_ins if costly else ():
            self._try(each)

    def _is_many_texts(self, shapes: Shapes) -> bool:
        if not all(
            len(s.shape) == 2 and s.dtype in ("int32", "int64") for s in self._source.inputs
        ):
            return False
        rows, tokens = self._rows(shapes), max(map(math.prod, shapes.values()))
        is_large = rows > _MANY_ROWS and tokens > _MANY_TOKENS
        return is_large and bool(points.apart(self._profiles, shapes))

    def _add_many_texts(self, label: str, shapes: Shapes) -> None:
        """Only an engine runs the whole. Its texts stay unseen, so that the CPU gets them too."""
        batch = next(p for p in self._profiles if admits(p, shapes))[self._batched[0]][0]
        count = max(batch.min, _DISTINCT_TEXTS)
        few = {name: (count, *shape[1:]) for name, shape in shapes.items()}
        call = self._call(label, few, self._next_samples(count))
        texts = itertools.cycle([call.row(row, self._axes or {}) for row in range(count)])
        self._cases.append(Case(label, list(itertools.islice(texts, self._rows(shapes))), True))
        for each in points.apart(self._profiles, shapes) if self._rows(shapes) == batch.max else ():
            self._try(each, whole=True)

    def _parts(self, shapes: Shapes) -> list[Call]:
        """Fill a batch: with samples that are yet to be checked, and then by repeating some."""
        rows, known = self._rows(shapes), self._answered.setdefault(self._key(shapes), [])
        fresh = sum(call not in self._checked for call in known)
        distinct = min(
            rows, max(_LEAST_DISTINCT, int(_DISTINCT_BYTES * rows / self._bytes(shapes)))
        )
        own = sum(self._is_unseen(index, shapes) for index in range(len(self._samples)))
        if self._samples:  # Cropped and repeated ones say little more than the first few.
            distinct = min(distinct, _LEAST_DISTINCT)
        missing = max(min(own, rows - fresh), distinct - len(known))
        batch = next(p for p in self._profiles if admits(p, shapes))[self._batched[0]][0]
        while missing > 0:
            size = max(batch.min, 1, min(missing, batch.opt))
            piece = {name: (size, *shape[1:]) for name, shape in shapes.items()}
            indices = self._take(size, piece)
            self._remember(self._call(SAMPLES, piece, indices), indices, piece)
            missing -= size
        ordered = sorted(known, key=self._checked.__contains__)
        self._checked.update(parts := list(itertools.islice(itertools.cycle(ordered), rows)))
        return parts

    def _remember(self, call: Call, indices: Sequence[int], shapes: Shapes) -> None:
        rows = (call.row(row, self._axes or {}) for row in range(self._rows(shapes)))
        self._answered.setdefault(self._key(shapes), []).extend(rows)
        self._saw(indices, shapes)

    def _take(self, count: int, shapes: Shapes) -> list[int]:
        """Choose the next real samples: first those of this size that have yet to run."""
        if not (total := len(self._samples)):
            return []
        unseen = [index for index in range(total) if self._is_unseen(index, shapes)][:count]
        return unseen + self._next_samples(count - len(unseen)) or [0]

    def _next_samples(self, count: int) -> list[int]:
        """Go on round the real samples, if there are any."""
        start, self._next_sample = self._next_sample, self._next_sample + count
        total = len(self._samples)
        return [index % total for index in range(start, self._next_sample)] if total else []

    def _is_unseen(self, index: int, shapes: Shapes) -> bool:
        own_size = real.is_own_size(self._samples[index], shapes, self._batched)
        return own_size and index not in self._seen_whole

    def _saw(self, indices: Sequence[int], shapes: Shapes) -> None:
        for index in indices[: self._rows(shapes)]:
            if not self._values and real.is_own_size(self._samples[index], shapes, self._batched):
                self._seen_whole.add(index)
            else:
                self._resized = True

    def _call(
        self, label: str, shapes: Shapes, indices: Sequence[int] = (), state: Arrays | None = None
    ) -> Call:
        """Run the source on these samples, or on noise: positive, if that alone shows anything."""
        for positive in (False, True) if self._noise else (False,):
            if self._noise:
                inputs = self._noise.draw(shapes, positive)
            else:
                inputs = real.stack([self._samples[i] for i in indices], 0, shapes, self._batched)
            inputs = inputs | values_at(self._values, label, inputs) | (state or {})
            outputs = self._source(inputs)
            if all(a.any() and not (a != a).any() for a in outputs.values() if a.size):
                break
        taken, given = (sum(a.nbytes for a in side.values()) for side in (inputs, outputs))
        if taken > self._most_taken:  # A smaller call, as with an empty cache, would mislead.
            self._growth, self._most_taken = 1 + given / taken, taken
        return Call(inputs, outputs, self._numbered(indices, self._rows(shapes)))

    def _numbered(self, indices: Sequence[int], count: int) -> tuple[int, ...]:
        """Return the number of each row, in a call of so many of these samples, or of noise."""
        if self._noise:
            return tuple(itertools.islice(self._numbers, count))
        taken = itertools.islice(itertools.cycle(indices), count)
        return tuple(number for index in taken for number in self._rows_of[index])

    def _remaining(self) -> Iterator[Case]:
        """Yield batches of the samples that have not yet been checked at their own size."""
        groups: dict[tuple, list[int]] = {}
        for index, sample in enumerate(self._samples):
            if index not in self._seen_whole:
                shapes = real.nearest_shapes(
                    sample, self._profiles, LARGEST_SIZE if self._batched else 1
                )
                groups.setdefault(tuple(shapes.items()), []).append(index)
        for key, group in groups.items():
            rows = self._rows(shapes := dict(key))
            for start in range(0, len(group), rows):
                picked = [self._samples[index] for index in group[start : start + rows]]
                if self._joins and self._bytes(shapes) > _SMALL_CALL:
                    shapes = real.nearest_shapes(picked[0], self._profiles, len(picked))
                inputs = real.stack(picked, 0, shapes, self._batched)
                count = self._rows(shapes)
                call = Call(
                    inputs, self._source(inputs), self._numbered(group[start : start + rows], count)
                )
                rows_apart = (call.row(row, self._axes or {}) for row in range(count))
                yield Case(SAMPLES, list(rows_apart) if self._joins else [call])
        for call in itertools.chain.from_iterable(self._answered.values()):
            case = Case(SAMPLES, [call] * max(1, self._profiles[0][self._batched[0]][0].min))
            if call not in self._checked and self._samples:
                yield case

    def _too_few_rows(self) -> bool:
        """Tell whether some output's channels have too few values yet to show their scales."""
        calls = {part for case in self._cases for part in case.parts}
        return len(self._cases) < LEAST_VALUES and any(
            sum(call.outputs[name].size for call in calls) < LEAST_VALUES * ref.shape[axis]
            for name, ref in self._cases[0].parts[0].outputs.items()
            for axis in scales.channel_axes(ref.shape, 1)[: 1 if ref.ndim > 3 else 2]
            if ref.dtype.kind not in "biu"
        )

    def _require_room(self, wanted: Sequence[points.Point]) -> None:
        """Refuse a range whose largest call cannot be checked in this machine's memory."""
        shapes = max((point.choices[0] for point in wanted), key=self._bytes)
        needed, free = _COPIES * self._bytes(shapes), free_memory()
        if (size := self._bytes(shapes) / self._growth) > MAX_ARRAY_BYTES or needed > free:
            raise InputError(
                f"The inputs at {shapes} take {size / 2**30:.3g} GiB, and checking that call "
                f"about {needed / 2**30:.3g} GiB of memory. {free / 2**30:.3g} GiB are free, and a "
                f"call's inputs may take {MAX_ARRAY_BYTES >> 30}. Lower the range's maximum."
            )

    def _bytes(self, shapes: Shapes) -> float:
        """Estimate the size of a call's inputs and outputs."""
        specs = self._source.inputs
        return self._growth * sum(
            math.prod(shapes[s.name]) * np.dtype(s.dtype).itemsize for s in specs
        )

    def _rows(self, shapes: Shapes) -> int:
        return shapes[self._batched[0]][0] if self._batched else 1

    @staticmethod
    def _key(shapes: Shapes) -> tuple:
        return tuple(shape[1:] for shape in shapes.values())


def _row_numbers(samples: Sequence[Arrays], cut: Sequence[str] = ()) -> list[list[int]]:
    """Number each sample's rows. A copy gets the number of its original, and so counts once.

    A row of a fixed batch is compared by itself only if it is answered so: in the inputs to `cut`.
    """
    firsts, numbers = dict[tuple[str, int], int](), itertools.count()

    def keys(sample: Arrays, count: int) -> Iterable[tuple[str, int]]:
        if not cut or count > len(sample[cut[0]]):  # Then the rows are another input's.
            return itertools.product([digest_of([sample])], range(count))
        rows = ({n: a[row] if n in cut else a for n, a in sample.items()} for row in range(count))
        return [(digest_of([row]), 0) for row in rows]

    counts = map(len, real.row_names(samples))
    return [
        [firsts.setdefault(k, next(numbers)) for k in each] for each in map(keys, samples, counts)
    ]
