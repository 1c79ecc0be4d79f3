"""Decodes the parts of one video side by side, as a GPU has up to eight decoders.

A part begins with a frame that no later one looks behind (an IDR), and that brings all parameter
sets which the stream has had so far. So it decodes by itself to the very same frames.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from trtsmith.core import threads
from trtsmith.tasks.data.media import pyav

_NEAR = 12  # So many packets of the first part are decoded ahead. Later parts are decoded whole.
_HASTE = 16  # So many packets are read for each that is passed on, until enough are ahead.
_SHORTEST = 48  # Packets.


class _Units(NamedTuple):
    """Where a codec has the type in a NAL unit's first byte, and the types that matter."""

    shift: int
    mask: int
    fresh_starts: tuple[int, ...]
    parameter_sets: tuple[int, ...]


_UNITS = {"h264": _Units(0, 31, (5,), (7, 8)), "hevc": _Units(1, 63, (19, 20), (32, 33, 34))}


class Decoder(Protocol):
    def decode(self, content: bytes | None, time: int) -> list[Any]:
        """Return the frames that are ready. None ends the part."""

    def close(self) -> None: ...


class Read(NamedTuple):
    """What is known of a packet, whose content has gone ahead."""

    stream: Any
    size: int
    pos: int | None
    pts: int | None
    dts: int | None
    duration: int | None
    time_base: Any
    is_keyframe: bool
    is_corrupt: bool
    is_discard: bool


class _Part:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._thread = decoder, ThreadPoolExecutor(1, "trtsmith-decode")
        self._waiting = collections.deque[tuple[bytes | None, int]]()
        self._started = collections.deque[Future[list[Any]]]()
        self.added = self.taken = 0

    def add(self, content: bytes | None, time: int = 0) -> None:
        self._waiting.append((content, time))
        self.added += content is not None

    def start(self, most: float = float("inf")) -> None:
        while self._waiting and len(self._started) < most:
            before = self._started[-1] if self._started else None
            job = functools.partial(self._decode, before, *self._waiting.popleft())
            self._started.append(threads.start(self._thread, job))

    def _decode(
        self, before: Future[list[Any]] | None, content: bytes | None, time: int
    ) -> list[Any]:
        if before:  # Once the main thread has returned, this runs on the caller's.
            before.exception()
        return self._decoder.decode(content, time)

    def take(self) -> list[Any]:
        self.start(_NEAR)
        self.taken += 1
        return self._started.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._started.clear()
        self._decoder.close()


class Segments:
    """Give each of `packets` that is the video's to `decode`, and then None."""

    def __init__(self, stream: Any, new: Callable[[], Decoder], width: int, ahead: int) -> None:
        """So many parts are decoded at once, and at most `ahead` frames wait."""
        codec = stream.codec_context.codec.canonical_name
        self._stream, self._new, self._width = stream, new, width
        self._ahead = max(ahead, _NEAR) if width > 1 else _NEAR
        self._filter = pyav().BitStreamFilterContext(f"{codec}_mp4toannexb", stream)
        self._units, self._parameter_sets = _UNITS[codec], set[bytes]()
        self._parts = collections.deque([_Part(new())])

    def packets(self, demuxed: Iterable[Any]) -> Iterator[Read]:
        """Yield the packets in their order, while later ones are being decoded."""
        ready, ahead, fresh = collections.deque[Read](), 0, 0
        for packet in (each for each in demuxed if each.size):
            ready.append(read := Read(*(getattr(packet, name) for name in Read._fields)))
            if read.stream is self._stream:
                self._add(b"".join(map(bytes, self._filter.filter(packet))), read.pts or 0)
                ahead, fresh = ahead + 1, fresh + 1
            while ready and (
                ready[0].stream is not self._stream
                or ahead > self._ahead
                or fresh > _HASTE
                or len(self._parts) > self._width
            ):
                if (read := ready.popleft()).stream is self._stream:
                    ahead, fresh = ahead - 1, 0
                yield read
        self._parts[-1].add(None)
        self._start()
        yield from ready

    def decode(self, packet: Read | None) -> list[Any]:
        frames = []
        if (first := self._parts[0]).taken == first.added:
            frames = first.take()
            self._parts.popleft().close()
            self._start()
        return frames + (self._parts[0].take() if packet else [])

    def _add(self, content: bytes, time: int) -> None:
        if self._width > 1 and self._stands_alone(content) and self._parts[-1].added >= _SHORTEST:
            self._parts[-1].add(None)
            self._parts.append(_Part(self._new()))
        self._parts[-1].add(content, time)
        self._start()

    def _start(self) -> None:
        for index, part in zip(range(self._width), self._parts, strict=False):
            part.start(*() if index else (_NEAR,))

    def _stands_alone(self, content: bytes) -> bool:
        shift, mask, fresh_starts, parameter_sets = self._units
        units = [(unit[0] >> shift & mask, unit) for unit in content.split(b"\0\0\1")[1:] if unit]
        own = {unit.rstrip(b"\0") for kind, unit in units if kind in parameter_sets}
        self._parameter_sets |= own
        return own == self._parameter_sets and any(kind in fresh_starts for kind, _ in units)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._parts:
                stack.callback(self._parts.pop().close)
