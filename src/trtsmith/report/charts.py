"""The coordinates of a line chart. The page's template draws it."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 52, 350, 12, 172
_MOST_TICKS = 7


class Chart(NamedTuple):
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(series: Mapping[str, Iterable[tuple[int, float]]]) -> Chart | None:
    """Space the x values evenly. y is logarithmic, so only positive values show."""
    kept = {name: [(x, y) for x, y in line if 0 < y < math.inf] for name, line in series.items()}
    xs = sorted({x for points in kept.values() for x, _ in points})
    if not xs:
        return None
    logs = [math.log10(y) for points in kept.values() for _, y in points]
    low = math.floor(min(logs))
    high = max(math.ceil(max(logs)), low + 1)
    across = {x: round(LEFT + (RIGHT - LEFT) * (i + 0.5) / len(xs), 1) for i, x in enumerate(xs)}

    def up(power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low), 1)

    powers = range(low, high + 1, math.ceil((high - low + 1) / _MOST_TICKS))
    return Chart(
        {name: [(across[x], up(math.log10(y))) for x, y in line] for name, line in kept.items()},
        [(across[x], str(x)) for x in xs[:: math.ceil(len(xs) / _MOST_TICKS)]],
        [(up(power), f"{10.0**power:g}") for power in powers],
    )
