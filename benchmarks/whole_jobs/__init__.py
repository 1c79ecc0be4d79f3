"""The jobs of `jobs.py`. Each file has `prepare(folder)` and `rows(folder)`.

Its `SIZES` name some of its data, and ten times as much.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple


class Row(NamedTuple):
    job: str
    peer: str
    ours: float
    theirs: float
    floor: float
    agreement: str
    agrees: bool


def best(job: Callable[[], Any], runs: int = 3) -> tuple[float, Any]:
    """The first run also warms it up."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return min(times), result
