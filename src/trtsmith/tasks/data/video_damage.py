"""Decodes a video up to its first damage. FFmpeg would paint over that, or skip it, in silence."""

import collections
import contextlib
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trtsmith.tasks.data.media import pyav

_SLACK_SECONDS = 0.5  # By how much a whole file may end before its stated length.
_RECENT = 32  # Frames or packets. Decoding lags reading by less.
_PACKED = ("flv", "matroska,webm")  # Their packets lie side by side, but for small headers.
_HEADER_BYTES, _INDEX_BYTES = 128, 32  # The second for each key frame.
_PAUSES = "If it only pauses there, copy its streams into an .mp4, which can say so."


def frames_until_damage(
    stream: Any, packets: Iterable[Any], decode: Callable[[Any], Iterable[Any]]
) -> Iterator[Any]:
    """Raise EOFError at a broken or lost frame, or if the file ends too early.

    The packets are those of all of the file's streams.
    """
    av, container, losses = pyav(), stream.container, _Losses(stream)
    end, has_begun, ends_broken = -math.inf, False, False
    for packet in (each for each in packets if each.size):
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((start + (packet.duration or 0)) * packet.time_base))
        ends_broken = packet.is_corrupt
        losses.read(packet)
        if packet.stream is not stream:
            continue
        if not (has_begun or stream.codec_context.is_open):
            # A bare stream has no clock to show a loss. But this refuses one that starts midway.
            explodes = packet.is_keyframe and container.format.name in ("h264", "hevc")
            checks = "crccheck+bitstream+buffer" + "+explode" * explodes
            stream.codec_context.options = stream.codec_context.options | {"err_detect": checks}
        if (has_begun := has_begun or packet.is_keyframe) and packet.is_corrupt:
            raise EOFError
        # A recording of a live stream starts with packets whose key frame it has missed.
        with contextlib.suppress(*() if has_begun else (av.InvalidDataError,)):
            yield from losses.checked(decode(packet))
    slack = _SLACK_SECONDS / 5 if losses.left_its_end_unread() else _SLACK_SECONDS
    slack = max(slack, 2 / (stream.guessed_rate or 1))
    if ends_broken or -math.inf < end < (container.duration or 0) / av.time_base - slack:
        raise EOFError  # The frames that the decoder still holds may have a gap between them.
    losses.has_ended = True
    yield from losses.checked(decode(None))
    losses.require_all_decoded()


class _Losses:
    """Tells lost frames from the pauses of a variable rate. A gap in time could be either.

    It is a loss if the decoder dropped a packet there, if the reader skipped bytes near it, or if
    it breaks the steady rate of a transport stream, which shows neither.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._format = stream, stream.container.format.name
        self._waiting = collections.deque[int](maxlen=4 * _RECENT)  # The times of packets.
        self._steps = collections.deque[int](maxlen=_RECENT)
        self._last: int | None = None
        self._first_key: int | None = None
        self._read_to, self._since_a_skip = math.inf, _RECENT
        self._packets, self._keys, self.has_ended = 0, 0, False

    def read(self, packet: Any) -> None:
        if self._format in _PACKED and packet.pos is not None:
            if packet.pos > self._read_to + _HEADER_BYTES:
                self._since_a_skip = 0
            self._read_to = packet.pos + packet.size
        if packet.stream is self._stream:
            self._since_a_skip, self._packets = self._since_a_skip + 1, self._packets + 1
            if packet.is_keyframe and not self._keys:
                self._first_key = packet.pts
            self._keys += packet.is_keyframe
            if packet.pts is not None and not packet.is_discard:
                self._waiting.append(packet.pts)

    def checked(self, frames: Iterable[Any]) -> Iterator[Any]:
        for frame in frames:
            if frame.is_corrupt:
                if None not in (frame.pts, self._first_key) and frame.pts < self._first_key:
                    continue  # It refers to a frame from before the recording began.
                raise EOFError
            if frame.pts is not None and self._last is not None:
                if (usual := self._usual_step()) and frame.pts - self._last > 1.5 * usual:
                    self._require_pause(frame.pts, usual)
                self._steps.append(frame.pts - self._last)
            self._last = frame.pts
            yield frame

    def left_its_end_unread(self) -> bool:
        index = 2 * _HEADER_BYTES + _INDEX_BYTES * self._keys
        return self._stream.container.size > self._read_to + index

    def require_all_decoded(self) -> None:
        if self._format == "avi" and self._packets < len(self._stream.index_entries):
            raise EOFError
        if (usual := self._usual_step()) and self._dropped_before(math.inf, usual):
            raise EOFError

    def _usual_step(self) -> float | None:
        """There is none where the stamps are in decoding order, as AVI has them with B-frames."""
        if self._format == "avi" and self._stream.codec_context.has_b_frames:
            return None
        if len(self._steps) < 2 or min(self._steps) <= 0:
            return None
        return statistics.median(self._steps)

    def _dropped_before(self, time: float, usual: float) -> bool:
        """A second field, or a frame that is never shown, lies nearer to its neighbour."""
        after = math.inf if self._last is None else self._last + 0.75 * usual
        return any(after < each < time - 0.75 * usual for each in self._waiting)

    def _require_pause(self, time: int, usual: float) -> None:
        if self._dropped_before(time, usual) or self._since_a_skip < _RECENT:
            raise EOFError
        is_steady = max(self._steps) - min(self._steps) <= 0.05 * usual
        # A recording may stop between a frame and the B-frames that are shown before it.
        is_last = self.has_ended and sum(each >= time for each in self._waiting) <= 2
        if self._format in ("mpeg", "mpegts") and is_steady and not is_last:
            raise EOFError(_PAUSES)
