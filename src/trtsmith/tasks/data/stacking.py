"""Pictures as batches, in few sizes: TensorRT-RTX compiles for each new one."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.files import Readable
from trtsmith.errors import InputError
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.pictures import Damage, Found, Picture
from trtsmith.tasks.gpu.fitting import Fitted, Pictures


class Stack(NamedTuple):
    inputs: Any  # It may end with copies of the last picture.
    pictures: Sequence[Picture]


def kind_of(picture: Picture) -> tuple[Any, ...]:
    """Pictures of one kind can share a batch."""
    return isinstance(picture.pixels, Fitted), picture.pixels.shape


def stacked(group: Sequence[Picture], layout: Layout, pads: bool) -> Iterator[Stack]:
    """A short group is filled up if it `pads`, and else goes one by one where the range allows."""
    whole = pads or len(group) == layout.batch or layout.least_batch > 1
    for part in [group] if whole and group else ([each] for each in group):
        rows: list[Any] = [each.pixels for each in part]
        rows += rows[-1:] * (layout.batch - len(rows)) * pads
        if isinstance(rows[0], Fitted):
            yield Stack(Pictures(rows), part)
            continue
        rows = [layout.arranged(row[None]) for row in rows]
        samples = np.empty((len(rows), *rows[0].shape[1:]), np.result_type(*rows))
        yield Stack(np.concatenate(rows, out=samples), part)


def stacks(
    found: Found, layout: Layout, may_pad: bool, damaged: Callable[[Readable, InputError], None]
) -> Generator[Stack, None, None]:
    """Yield batches of neighbours of one kind. `damaged` raises, or lets a file go."""
    group, compiled = list[Picture](), set[tuple[Any, ...]]()

    def ended() -> Iterator[Stack]:
        """Fill a short group up, where that size has run already."""
        part, group[:] = group[:], []
        if len(part) == layout.batch:
            compiled.add(kind_of(part[0]))
        return stacked(part, layout, bool(may_pad and part and kind_of(part[0]) in compiled))

    with contextlib.closing(found):
        try:
            for each in found:
                if isinstance(each, Damage):
                    damaged(*each)
                    continue
                if group and kind_of(group[0]) != kind_of(each):
                    yield from ended()
                group.append(each)
                if len(group) == layout.batch:
                    yield from ended()
        except InputError:  # The pictures before a bad one are still run.
            yield from ended()
            raise
    yield from ended()
