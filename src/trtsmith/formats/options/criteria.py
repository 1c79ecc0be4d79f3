"""What the user says a result must meet: tolerances and metrics, by output."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trtsmith.core.tensors import as_names
from trtsmith.errors import InputError
from trtsmith.formats.options.kinds import Kind

EVERY_OUTPUT = "*"
LEAST_AGREEMENT = {"top1": 0.99, "dice": 0.95, "boxes": 0.95, "text": 0.99}
_LEAST_OF_A_FUNCTION = 0.99


class Metric(NamedTuple):
    kind: str | Callable[[Any, Any], float]
    least: float

    @property
    def name(self) -> str:
        return (
            self.kind if isinstance(self.kind, str) else getattr(self.kind, "__name__", "function")
        )

    def __str__(self) -> str:
        return f"{self.name}:{self.least}"


class SampleLimit(NamedTuple):
    """How many samples verify."""

    usual: int
    if_small: int = 0

    @property
    def most(self) -> int:
        return max(self)


@dataclass(frozen=True)
class Criteria:
    """With none given, each output gets the precision's default tolerance."""

    tolerances: Mapping[str, float] = field(default_factory=dict)
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    precision: str | None = None  # The result's. With none, no task that the model states counts.
    same_weights: bool = True  # If they may be others, rounding need not explain a difference.

    def tolerance_of(self, output: str) -> float | None:
        return self.tolerances.get(output, self.tolerances.get(EVERY_OUTPUT))


def _by_output(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    return dict(text.rpartition("=")[::2] for text in as_names(value))


def parse_tolerances(value: Any) -> dict[str, float] | None:
    """Read a number, `OUTPUT=X` words, or a dict."""
    named = isinstance(value, Mapping | str | list | tuple)
    given = _by_output(value) if named else {EVERY_OUTPUT: value}
    parsed = {name or EVERY_OUTPUT: float(limit) for name, limit in given.items()}
    if not all(0 <= limit < math.inf for limit in parsed.values()):
        raise ValueError(value)
    return parsed or None


def parse_metrics(value: Any) -> dict[str, Metric] | None:
    """Read, by output, `KIND`, `KIND:LEAST`, a function, or a pair of one and its least value."""
    return {name: _metric(each) for name, each in _by_output(value).items()} or None


def _metric(value: Any) -> Metric:
    parts = value.split(":") if isinstance(value, str) else [value] if callable(value) else value
    kind, *given = parts
    if not callable(kind) and kind not in LEAST_AGREEMENT:
        raise InputError(
            f"Cannot measure {kind!r}. Write OUTPUT=KIND, with one of {', '.join(LEAST_AGREEMENT)}."
        )
    (least,) = given or [_LEAST_OF_A_FUNCTION if callable(kind) else LEAST_AGREEMENT[kind]]
    if not 0 <= float(least) <= 1:
        raise ValueError(value)
    return Metric(kind, float(least))


def named_metrics(metrics: Mapping[str, Metric] | None) -> dict[str, str]:
    """Spell the metrics that can be: a function cannot."""
    return {name: str(each) for name, each in (metrics or {}).items() if not callable(each.kind)}


TOLERANCES = Kind(
    "[OUTPUT=]X",
    list[str],
    parse_tolerances,
    lambda value: [x if name == EVERY_OUTPUT else f"{name}={x}" for name, x in value.items()],
    "a number such as 0.01, or OUTPUT=X for one output",
    'A number, or a dict by output name in which "*" stands for all others.',
)
METRICS = Kind(
    "OUTPUT=KIND[:LEAST]",
    list[str],
    parse_metrics,
    lambda value: [f"{name}={text}" for name, text in named_metrics(value).items()],
    "OUTPUT=KIND, or OUTPUT=KIND:LEAST with a least agreement from 0 to 1",
    "A dict by output name. A value may also be `f(output, reference)`, which scores one sample "
    "from 0 to 1, or the pair `(f, least)`.",
)
