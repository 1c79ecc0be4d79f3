"""Iterables of frames that are read at once, each on a thread, and that share batches."""

import collections
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from trtsmith.core.files import InMemory, Readable
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import Steps
from trtsmith.tasks.data.files import Batch, Files
from trtsmith.tasks.data.reading import Reading

if TYPE_CHECKING:
    from trtsmith.tasks.data.pictures import Picture
    from trtsmith.tasks.data.preparing import Preparer


def are_cameras(data: Any) -> bool:
    def is_camera(each: Any) -> bool:
        others = str | bytes | os.PathLike | Mapping | list | tuple
        return isinstance(each, Iterable) and not (
            isinstance(each, others) or hasattr(each, "shape")
        )

    return isinstance(data, list | tuple) and bool(data) and all(map(is_camera, data))


@dataclass
class _Feed:
    ready: "collections.deque[Picture]" = field(default_factory=collections.deque)
    dropped: int = 0
    has_ended: bool = False
    failure: BaseException | None = None


class Cameras(Files):
    def __init__(
        self,
        cameras: Sequence[Iterable[Any]],
        how: Preprocessing,
        steps: Steps | None,
        reading: Reading,
    ) -> None:
        self._cameras, self._changed, self._is_over = cameras, threading.Condition(), False
        super().__init__("", how, steps, reading)

    def _find(self) -> None:
        self.kind = "images"

    def _name(self, file: Readable) -> str:
        return file.name

    def batches(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Batch]:
        """A batch is whatever has come meanwhile, so no camera waits for another."""
        from trtsmith.tasks.data.stacking import kind_of, stacked

        preparer, feeds = self._preparer(specs, profiles), [_Feed() for _ in self._cameras]
        layout, numbers = preparer.layout, itertools.count()
        for index, feed in enumerate(feeds):  # A camera that hangs is not to keep Python alive.
            arguments = index, feed, preparer
            threading.Thread(None, self._watch, "trtsmith-camera", arguments, daemon=True).start()
        turns = collections.deque(feeds)
        try:
            while taken := self._take(turns, layout.batch):
                taken = [each._replace(file=InMemory(next(numbers), None)) for each in taken]
                for _, alike in itertools.groupby(taken, kind_of):
                    group = list(alike)
                    for stack in stacked(group, layout, self._reading.may_pad and len(group) > 1):
                        yield self._stack(specs, stack)
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()

    def _take(self, turns: "collections.deque[_Feed]", most: int) -> "list[Picture]":
        """Take a frame from each camera in turn. Return none once all have ended."""
        taken: list[Picture] = []
        with self._changed:
            self._changed.wait_for(
                lambda: any(f.ready or f.failure for f in turns) or all(f.has_ended for f in turns)
            )
            for feed in turns:
                if feed.failure and not feed.ready:
                    raise feed.failure
            while len(taken) < most and any(feed.ready for feed in turns):
                turns.rotate(-1)
                if (feed := turns[-1]).ready:
                    picture = feed.ready.popleft()
                    counted = {"dropped": feed.dropped} if self._reading.drop_frames else {}
                    taken.append(picture._replace(details={**picture.details, **counted}))
            self._changed.notify_all()
        return taken

    def _watch(self, index: int, feed: _Feed, preparer: "Preparer") -> None:
        room, failure = -(-preparer.layout.batch // len(self._cameras)), None
        try:
            for number, frame in enumerate(self._cameras[index]):
                picture = _picture(frame, {"camera": index, "frame": number}, preparer)
                with self._changed:
                    if self._reading.drop_frames:
                        feed.dropped += len(feed.ready)
                        feed.ready.clear()
                    self._changed.wait_for(lambda: len(feed.ready) < room or self._is_over)
                    if self._is_over:
                        return
                    feed.ready.append(picture)
                    self._changed.notify_all()
        except BaseException as error:
            failure = error
        with self._changed:
            feed.has_ended, feed.failure = True, failure
            self._changed.notify_all()


def _picture(frame: Any, details: dict[str, int], preparer: "Preparer") -> "Picture":
    from trtsmith.tasks.data.pictures import Picture

    is_rgb = isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,)
    if not (is_rgb and frame.size):
        raise InputError(
            f"Frame {details['frame']} of camera {details['camera']} is no picture. Give a UINT8 "
            "array by height, width and three channels, red first."
        )
    pixels, placement = preparer.frame(frame)
    if isinstance(pixels, np.ndarray) and np.may_share_memory(pixels, frame):
        pixels = pixels.copy()  # A camera may fill its array again.
    return Picture(InMemory(0, None), details, pixels, placement, decoder="")
