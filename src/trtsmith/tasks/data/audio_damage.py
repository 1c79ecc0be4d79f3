"""Decodes audio up to its first damage, much of which FFmpeg would skip in silence."""

import math
import os
from collections.abc import Iterator
from typing import Any

from trtsmith.core.files import Readable, head
from trtsmith.errors import InputError
from trtsmith.tasks.data import media

_SLACK_SECONDS = 0.2  # By how much a lossy codec may fall short of the stated length.
_UNKNOWN_SIZE = 0x7FFF0000  # A WAV file that was written to a pipe states this size, or more.
_TAGS, _TAG_BYTES = (b"ID3", b"TAG", b"APETAGEX"), 256  # They lie between files that were joined.


def whole_frames(file: Readable, stream: Any) -> Iterator[Any]:
    """Yield the frames, and raise where some are missing."""
    stream.codec_context.options = {"err_detect": "crccheck+explode"}
    seconds, losses = 0.0, _Losses(stream)
    for packet in stream.container.demux():
        losses.read(packet)
        for frame in losses.decoded(packet) if packet.stream is stream else ():
            if losses.skipped_bytes:
                raise _damaged(file, seconds)
            seconds += frame.samples / frame.sample_rate
            yield frame
    if losses.is_short(seconds) or _is_short_wav(file):
        raise _damaged(file, seconds)


class _Losses:
    def __init__(self, stream: Any) -> None:
        self._stream, self._kind = stream, stream.container.format.name
        self._read_to, self.skipped_bytes = math.inf, False
        self._end, self._has_gap = -math.inf, False

    def read(self, packet: Any) -> None:
        if self._kind == "aac" and packet.size:  # It has no clock, but no room between packets.
            self.skipped_bytes |= packet.pos > self._read_to + _TAG_BYTES
            self._read_to = packet.pos + packet.size
        if packet.pts is not None:
            start = float(packet.pts * packet.time_base)
            self._has_gap |= -math.inf < self._end < start - _SLACK_SECONDS
            self._end = max(self._end, start + float((packet.duration or 0) * packet.time_base))

    def decoded(self, packet: Any) -> list[Any]:
        """An MP3 may hold tags anywhere, and anything at all behind its last frame."""
        try:
            return packet.decode()
        except media.pyav().InvalidDataError:
            if self._kind != "mp3":
                raise
            self.skipped_bytes |= not bytes(packet).startswith(_TAGS)
            return []

    def is_short(self, seconds: float) -> bool:
        """Compare the stated length with so many decoded seconds, or else with the last stamp."""
        if not (stated := stated_seconds(self._stream)):
            return False
        if self._kind in ("aiff", "flac"):
            return seconds < stated - _SLACK_SECONDS / 100
        # Ogg cannot pause. Where streams were chained, it states only one's length.
        lost_a_page = self._kind == "ogg" and self._has_gap and self._end < stated + _SLACK_SECONDS
        return lost_a_page or max(seconds, self._end) < stated - _SLACK_SECONDS


def _damaged(file: Readable, seconds: float) -> InputError:
    return InputError(
        f"'{file}' is cut off or damaged: {seconds:.1f} seconds could be read. Copy it again."
    )


def stated_seconds(stream: Any) -> float | None:
    container = stream.container
    if stream.duration is None:
        return container.duration and container.duration / media.pyav().time_base
    stated = float(stream.duration * stream.time_base)
    # Where these state none, or were joined, FFmpeg guesses it from the size and the bit rate.
    is_bare = container.format.name in ("aac", "mp3")
    return None if is_bare and stated * (stream.bit_rate or 0) < 8.1 * container.size else stated


def _is_short_wav(file: Readable) -> bool:
    """FFmpeg takes a WAV file's length from its size. Some writers miscount the header."""
    stated = int.from_bytes((start := head(file, 8))[4:], "little")
    with file.open("rb") as content:
        size = content.seek(0, os.SEEK_END)
    return start.startswith(b"RIFF") and size + 64 < stated < _UNKNOWN_SIZE
