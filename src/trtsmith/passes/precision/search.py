"""Finding the few items that must be given up, among many, with few trials."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Asked = TypeVar("Asked")
Found = TypeVar("Found")
Questions = Generator[Asked, bool, Found]  # Yields each trial, and is sent whether it passed.


def answered(questions: Questions[Asked, Found], passes: Callable[[Asked], bool]) -> Found:
    try:
        asked = next(questions)
        while True:
            asked = questions.send(passes(asked))
    except StopIteration as end:
        return end.value


def needed_items(
    order: Sequence[str], passes: Callable[[list[str]], bool], goes_on: Callable[[], bool]
) -> list[str]:
    return answered(narrowing_down(order, goes_on), passes)


def narrowing_down(
    order: Sequence[str], goes_on: Callable[[], bool]
) -> Questions[list[str], list[str]]:
    """Find a small part of `order` that passes, given that all does. Early items are preferred.

    The last item of the shortest passing prefix is needed. It is kept, and the search goes on among
    those before it, stepping back in doubling strides because culprits tend to be neighbours. So k
    needed items among n cost about 2k log(n/k) trials. The result is always a set that passed, even
    where passing is not monotone. Once `goes_on` says no, it may hold more than it must.
    """
    kept: list[str] = []
    good = len(order)  # `kept` and the first `good` items pass together.
    while good and goes_on():
        if (yield kept):
            return kept
        bad, stride = 0, 1 if kept else good
        while good - bad > 1 and goes_on():
            trial = max(good - stride, (good + bad) // 2)
            if (yield [*order[:trial], *kept]):
                good, stride = trial, 2 * stride
            else:
                bad = trial
        good -= 1
        kept.insert(0, order[good])
    return [*order[:good], *kept]
