"""Tries a classifier's least sure samples at every batch size, as the sure ones hide a fault."""

from collections.abc import Iterator, Mapping, Sequence

from trtsmith.verification.cases import CLOSE_CALLS, Call, Case, first_of_each_shape
from trtsmith.verification.kinds import PROBABILITIES
from trtsmith.verification.output_facts import OutputFacts


def close_calls(cases: Sequence[Case], facts: Mapping[str, OutputFacts]) -> Iterator[Case]:
    """Yield one more case for each shape. The samples must be independent."""
    if all(each.kind != PROBABILITIES for each in facts.values()):
        return
    axes = {name: each.axis for name, each in facts.items()}
    by_size: dict[tuple, list[Call]] = {}
    for call in dict.fromkeys(part for case in cases for part in case.parts):
        size = tuple(array.shape[1:] for array in call.inputs.values())
        count = len(next(iter(call.inputs.values())))
        by_size.setdefault(size, []).extend(call.row(row, axes) for row in range(count))

    for case in first_of_each_shape(cases):
        shapes = list(case.shapes.values())
        samples = by_size.get(tuple(shape[1:] for shape in shapes), [])
        if len(samples) > shapes[0][0] > 0:
            closest = max(samples, key=lambda sample: doubt(sample, facts))
            if doubt(closest, facts) > 0:
                yield Case(CLOSE_CALLS, [closest] * shapes[0][0], for_engines=True)


def doubt(sample: Call, facts: Mapping[str, OutputFacts]) -> float:
    """Measure how unsure the source is of a sample's class. Maps and sequences do not count."""
    chances = (
        array
        for name, array in sample.outputs.items()
        if facts[name].kind == PROBABILITIES and array.squeeze().ndim <= 1
    )
    return sum(float((array * (1 - array)).sum()) for array in chances)
