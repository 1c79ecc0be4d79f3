"""Lets the same few samples take turns at each place of each shape, so that a trend can show."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from trtsmith.core.shapes import Shapes
from trtsmith.verification.cases import TURNS, BatchAxes, Call, Case, first_of_each_shape
from trtsmith.verification.least_confident import doubt
from trtsmith.verification.output_facts import OutputFacts
from trtsmith.verification.series import LEAST_IN_A_GROUP, LEAST_SAMPLES

_MOST_SAMPLE_BYTES, _SMALL_CALL_BYTES, _MOST_CALL_BYTES = 8 << 20, 4 << 20, 128 << 20
_MOST_OWN_SHAPES = 8  # Where real samples have more, no one of them stands for much of the data.
_BLANK = 0.01  # A map with no higher probability shows no error.

# Gives so many samples, of the size that these shapes have.
MoreSamples = Callable[[Shapes, int], Sequence[Call]]


def turns(
    cases: Sequence[Case],
    facts: Mapping[str, OutputFacts],
    names: Collection[str],
    more: MoreSamples,
) -> Iterator[Case]:
    """Yield further cases for these outputs, at no new shape. The samples must be independent."""
    if not names:
        return
    maps = [name for name in names if facts[name].shows_trends]
    axes = {name: each.axis for name, each in facts.items()}
    pools: dict[tuple, list[Call]] = {}  # Distinct samples, by their size.
    for case in cases:
        for row in _rows(case, axes) if _is_cheap(case) else ():
            _add(pools.setdefault(_size(case.shapes), []), row)
    for case in filter(_is_cheap, _one_of_each_shape(cases)):
        pool = pools[_size(case.shapes)]
        if maps:
            chosen = _not_blank(pool, maps, case.shapes, more)
        else:
            count = LEAST_SAMPLES if _bytes(case) <= _SMALL_CALL_BYTES else LEAST_IN_A_GROUP
            doubts = {sample: doubt(sample, facts) for sample in pool}
            chosen = sorted(filter(doubts.get, pool), key=lambda each: -doubts[each])[:count]
        for turn in range(len(chosen)) if len(chosen) >= LEAST_IN_A_GROUP else ():
            parts = [chosen[(turn + place) % len(chosen)] for place in range(_batch(case))]
            yield Case(TURNS, parts, for_engines=True)


def _one_of_each_shape(cases: Sequence[Case]) -> list[Case]:
    """List the range's shapes, and those of the real samples if they are few."""
    every = first_of_each_shape(cases)
    of_the_range = first_of_each_shape(case for case in cases if case.label != "samples")
    return every if len(every) - len(of_the_range) <= _MOST_OWN_SHAPES else of_the_range


def _not_blank(
    pool: list[Call], maps: Sequence[str], shapes: Shapes, more: MoreSamples
) -> list[Call]:
    """Choose samples that show something, if two tries bring enough. The pool keeps new ones."""

    def showing() -> list[Call]:
        return [each for each in pool if any((each.outputs[n] > _BLANK).any() for n in maps)]

    for _ in range(2):
        for sample in more(shapes, LEAST_IN_A_GROUP - len(showing())):
            _add(pool, sample)
    return list(dict.fromkeys([*showing(), *pool]))[:LEAST_IN_A_GROUP]


def _batch(case: Case) -> int:
    return next(iter(case.shapes.values()))[0]


def _rows(case: Case, axes: BatchAxes) -> Sequence[Call]:
    if _batch(case) == len(case.parts):
        return case.parts
    return [case.parts[0].row(row, axes) for row in range(_batch(case))]


def _bytes(case: Case) -> int:
    sides = (side for part in case.parts for side in (part.inputs, part.outputs))
    return sum(array.nbytes for side in sides for array in side.values())


def _is_cheap(case: Case) -> bool:
    return 0 < _bytes(case) <= min(_MOST_SAMPLE_BYTES * _batch(case), _MOST_CALL_BYTES)


def _size(shapes: Shapes) -> tuple:
    return tuple(shape[1:] for shape in shapes.values())


def _add(pool: list[Call], sample: Call) -> None:
    """Add the sample, unless the pool has one with its inputs."""
    if not any(
        known is sample or all(np.array_equal(known.inputs[n], a) for n, a in sample.inputs.items())
        for known in pool
    ):
        pool.append(sample)
