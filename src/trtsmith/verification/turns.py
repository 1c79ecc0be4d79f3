"""Lets several samples take turns at each place of the range's shapes, so that a trend can show."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from trtsmith.core.shapes import Shapes
from trtsmith.verification.cases import ORDERS, TURNS, BatchAxes, Call, Case
from trtsmith.verification.output_facts import OutputFacts
from trtsmith.verification.trends import LEAST_IN_A_GROUP

_MOST_SAMPLE_BYTES, _MOST_CALL_BYTES = 4 << 20, 128 << 20

MoreSamples = Callable[
    [Shapes, int], Sequence[Call]
]  # So many, of the size that these shapes have.


def turns(
    cases: Sequence[Case], facts: Mapping[str, OutputFacts], more: MoreSamples
) -> Iterator[Case]:
    """Yield further cases, at no new shape. The samples must be independent."""
    if not any(each.shows_trends and each.class_axis for each in facts.values()):
        return
    axes = {name: each.axis for name, each in facts.items()}
    pools: dict[tuple, list[Call]] = {}  # Distinct samples, by their size.
    calls: dict[tuple, list[list[Call]]] = {}  # The samples of each call, by its shapes.
    for case in cases:
        if _is_cheap(rows := _rows(case, axes)):
            pool = pools.setdefault(_size(case.shapes), [])
            calls.setdefault(tuple(case.shapes.items()), []).append([_in(pool, r) for r in rows])
    of_the_range = (case for case in cases if case.label not in ("samples", ORDERS))
    for key in dict.fromkeys(tuple(case.shapes.items()) for case in of_the_range):
        if key not in calls:
            continue
        pool = pools[_size(shapes := dict(key))]
        for sample in more(shapes, LEAST_IN_A_GROUP - len(pool)):
            _in(pool, sample)
        places = [set(samples) for samples in zip(*calls[key], strict=True)]
        while min(map(len, places)) < LEAST_IN_A_GROUP <= len(pool):
            parts = [_next_for(seen, pool, place) for place, seen in enumerate(places)]
            yield Case(TURNS, parts, for_engines=True)


def _rows(case: Case, axes: BatchAxes) -> Sequence[Call]:
    count = next(iter(case.shapes.values()))[0]
    if count == len(case.parts):
        return case.parts
    return [case.parts[0].row(row, axes) for row in range(count)]


def _is_cheap(rows: Sequence[Call]) -> bool:
    sides = (side for row in rows[:1] for side in (row.inputs, row.outputs))
    size = sum(array.nbytes for side in sides for array in side.values())
    return 0 < size <= _MOST_SAMPLE_BYTES and size * len(rows) <= _MOST_CALL_BYTES


def _size(shapes: Shapes) -> tuple:
    return tuple(shape[1:] for shape in shapes.values())


def _in(pool: list[Call], sample: Call) -> Call:
    """Return the pool's sample with these inputs, after adding it if there is none."""
    for known in pool:
        if known is sample or all(
            np.array_equal(known.inputs[n], a) for n, a in sample.inputs.items()
        ):
            return known
    pool.append(sample)
    return sample


def _next_for(seen: set[Call], pool: Sequence[Call], place: int) -> Call:
    """Choose a sample that this place has not `seen`, and add it to those."""
    start = place % LEAST_IN_A_GROUP
    sample = next(
        (each for each in (*pool[start:], *pool[:start]) if each not in seen), pool[start]
    )
    seen.add(sample)
    return sample
