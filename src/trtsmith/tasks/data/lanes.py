"""Reads several videos at once. Their batches take turns, in an order that no clock decides."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from trtsmith.core import threads
from trtsmith.errors import InputError

T = TypeVar("T")


class Place(NamedTuple):
    lane: int
    is_last: bool  # Of its lane, which has then ended well.


@dataclass
class _Lane:
    number: int
    items: Generator[Any, None, None]
    coming: "Future[Any]"
    held: Any = None  # Until it is known whether another follows.


def in_turns(
    lanes: Iterable[Generator[T, None, None]], width: int, ended: Callable[[int], None]
) -> Generator[tuple[T, Place], None, None]:
    """Run so many lanes at once. `ended` hears of each, and may raise as a lane may.

    The lanes before one that fails are finished first, and those after it are dropped.
    """
    waiting, running = enumerate(lanes), collections.deque[_Lane]()
    failure, last = None, float("inf")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(width, "trtsmith-video") as pool:
        stack.callback(_close, running)
        while True:
            for number, items in itertools.islice(waiting, 0 if failure else width - len(running)):
                running.append(
                    _Lane(number, items, threads.start(pool, partial(next, items, None)))
                )
            if not running:
                break
            lane = running[0]
            item, lane.held = lane.held, None
            try:
                if (following := lane.coming.result()) is None and lane.number < last:
                    ended(lane.number)
            except InputError as error:
                following = None
                if lane.number < last:
                    failure, last = error, lane.number
            if following is None or lane.number > last:
                running.popleft().items.close()
            else:
                lane.held, lane.coming = (
                    following,
                    threads.start(pool, partial(next, lane.items, None)),
                )
                running.rotate(-1)
            if item is not None and lane.number <= last:
                yield item, Place(lane.number, following is None and lane.number < last)
    if failure:
        raise failure


def _close(lanes: Iterable[_Lane]) -> None:
    for lane in lanes:
        lane.items.close()
