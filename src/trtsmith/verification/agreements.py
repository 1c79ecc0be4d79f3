"""Binds metrics to a model's outputs: those that the user names, and those that would fit."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trtsmith.errors import InputError
from trtsmith.formats.options.criteria import Metric
from trtsmith.tasks.comparing import Tally
from trtsmith.verification import metrics
from trtsmith.verification.boxes import BoxMetric, Outputs
from trtsmith.verification.output_facts import OutputFacts

_SPARE = {"dice": 20, "boxes": 4, "rows": 4, "text": 2}  # With fewer, no sample counts as ruined.


class Stated(NamedTuple):
    """The metric of a task that the model itself states."""

    kind: str
    decides: bool = False  # In place of the tolerance, as one that the user names does.


@dataclass(frozen=True, eq=False)
class Agreement:
    metric: Metric
    outputs: Sequence[str]  # All that it reads.
    tally: Callable[[Outputs, Outputs], Tally]
    samples: Sequence[Outputs]  # The reference's, each once.
    lenient: bool = False  # Whether it misses only by more changes than chance would make.

    @functools.cached_property
    def totals(self) -> Tally:
        """What the whole reference holds. A part of it may not miss more than the whole may."""
        if callable(self.metric.kind):
            return {"": (0, len(self.samples))}
        return metrics.pooled(self.tally(each, each) for each in self.samples)

    @property
    def has_content(self) -> bool:
        return any(count for _, count in self.totals.values())

    def is_ruined(self, tally: Tally) -> bool:
        """Tell whether one sample is so far off that the others may not make up for it."""
        if self.lenient or (spare := _SPARE.get(str(self.metric.kind))) is None:
            return False
        return metrics.agreement(tally, spare=spare) < self.metric.least / 2


def bind(name: str, metric: Metric, samples: Sequence[Outputs]) -> Agreement:
    """Bind a metric to an output. `samples` are the reference's, each with a batch axis of 1."""
    if metric.kind == "boxes":
        if not (layout := BoxMetric.find(name, samples)):
            raise InputError(
                f"Output {name!r} does not look like boxes with scores. Give another metric, or in "
                "Python a function of your own."
            )
        return Agreement(metric, layout.decoding.outputs, layout.tally, samples)
    arrays = (each[name] for each in samples)
    count: Callable[..., Tally] = metrics.top1
    if callable(metric.kind):
        count = functools.partial(metrics.of_function, metric.kind)
    elif metric.kind == "dice":
        count = functools.partial(metrics.dice, threshold=metrics.mask_threshold(arrays))
    elif metric.kind == "text":
        count = functools.partial(metrics.text, blank=metrics.blank_class(arrays))
    return Agreement(
        metric, [name], lambda a, b: count(a[name], b[name]) if b[name].size else {}, samples
    )


def fitting_kinds(name: str, facts: OutputFacts, samples: Sequence[Outputs]) -> Iterator[str]:
    """Yield the metrics that suit the output's shape and kind, the likeliest first."""
    array = samples[0][name]
    floats, rank = array.dtype.kind not in "biu", array.ndim
    if rank > 1 and facts.class_axis is None and BoxMetric.find(name, samples):
        yield "boxes"
    if rank > (3 if floats else 2):
        yield "dice"
    elif floats and rank > 1 and array.shape[-1] > 1:
        if rank == 3 and facts.class_axis == 2:
            yield "text"
        yield "top1"
