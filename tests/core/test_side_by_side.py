import threading
import time

import pytest

from trtsmith.core.children import Child
from trtsmith.core.side_by_side import meanwhile, room_for, side_by_side
from trtsmith.core.threads import raise_if_stopped
from trtsmith.errors import BuildError


def test_items_are_worked_on_at_once_and_come_back_in_order():
    together = threading.Barrier(3, timeout=30)

    def work(item):
        together.wait()
        return 2 * item

    assert side_by_side(work, range(6), 3) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("failure", [TimeoutError, ZeroDivisionError])
def test_a_deadline_or_an_error_ends_the_children(failure):
    children, began = [Child("A sleeper", BuildError) for _ in range(2)], time.monotonic()

    def work(child):
        if child:
            return child.call(time.sleep, 1000)  # Longer than a test may take.
        return 1 / 0 if failure is ZeroDivisionError else None

    with pytest.raises(failure):
        side_by_side(work, [*children, None], 3, began + 2)
    for child in children:
        child.close()
    assert not any(child.alive for child in children)


def test_there_is_always_room_for_one():
    assert room_for(1 << 60) == 1


def test_work_that_is_done_meanwhile_ends_with_the_block_and_its_error_is_dropped():
    started, seen = threading.Event(), []

    def endless():
        try:
            while True:
                started.set()
                raise_if_stopped()
        finally:
            seen.append("stopped")

    with meanwhile(endless), meanwhile(lambda: 1 / 0):
        assert started.wait(10) and not seen
    assert seen == ["stopped"]
