"""The windows that a recording is heard in: one after another, or side by side."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from trtsmith.core.files import Readable
from trtsmith.formats.generation import LANGUAGE, Speech
from trtsmith.runtime.token_loop import Request, Written
from trtsmith.tasks.data import audio
from trtsmith.tasks.generating.spectrogram import Clip, Spectrogram, making_clips, whole_spectrogram
from trtsmith.tasks.gpu.clips import Listener

_LAST_SHARE = 5  # A chunk ends in the last fifth of a window,
_PAUSE = 25  # amid the quietest so many frames there.


class Segment(NamedTuple):
    begin: int  # In frames, like the next.
    end: int
    tokens: Sequence[int]


@dataclass
class Transcript:
    start: Sequence[int]  # The decoder's first tokens, with the language once that is known.
    timed: bool
    seconds: float = 0
    segments: list[Segment] = field(default_factory=list)
    reached_limit: bool = False


Hearing = Generator[Sequence[Request], Sequence[Written], Transcript]


def in_turn(file: Readable, speech: Speech, request: Request, listener: Listener | None) -> Hearing:
    """Do as `generate` does."""
    with whole_spectrogram(file, speech, listener) as (sound, samples):
        request = replace(request, timed=request.timed or sound.frames > speech.frames)
        found = yield from _side_by_side([sound], speech, _steered(request, speech))
    return replace(found[0], seconds=samples / speech.rate)


def in_chunks(
    file: Readable, speech: Speech, request: Request, listener: Listener | None, batch: int
) -> Hearing:
    """Hear each chunk as a recording of its own, in the language of the first."""
    request, samples = _steered(request, speech), 0
    whole = Transcript(request.start, request.timed)
    with (
        contextlib.closing(chunks(file, speech)) as rest,
        making_clips(speech, listener) as clip_of,
    ):

        def next_batch() -> list[Clip]:
            sounds = list(itertools.islice(rest, batch))  # Busy threads would slow the cutting.
            return list(map(clip_of, sounds))

        coming = next_batch()
        if LANGUAGE in request.start and len(coming) > 1:
            inputs = {"input_features": coming[0].window(0)}
            (written,) = yield [replace(request, inputs=inputs, most=1, sampling=None)]
            whole.start = written.start
        while coming:
            clips, coming = coming, next_batch()
            found = yield from _side_by_side(clips, speech, replace(request, start=whole.start))
            for clip, part in zip(clips, found, strict=True):
                first, samples = samples // speech.hop, samples + clip.samples
                whole.segments += (
                    Segment(first + min(begin, clip.frames), first + min(end, clip.frames), tokens)
                    for begin, end, tokens in part.segments
                )
                whole.start = part.start
                whole.reached_limit |= part.reached_limit
    return replace(whole, seconds=samples / speech.rate)


def chunks(file: Readable, speech: Speech) -> Generator[np.ndarray, None, None]:
    """Cut the sound into pieces that each fit a window, between two frames."""
    size, held, count = speech.frames * speech.hop, list[np.ndarray](), 0
    with contextlib.closing(audio.pieces(file, speech.rate)) as pieces:
        for piece in pieces:
            held, count = [*held, piece], count + len(piece)
            if count > size:
                sound = np.concatenate(held) if len(held) > 1 else piece
                while len(sound) > size:
                    yield sound[: (cut := _pause_in(sound[:size], speech))]
                    sound = sound[cut:]
                held, count = [sound], len(sound)
    yield np.concatenate(held)


def _pause_in(window: np.ndarray, speech: Speech) -> int:
    first = speech.frames - max(speech.frames // _LAST_SHARE, 1)
    frames = window[first * speech.hop :].reshape(-1, speech.hop)
    powers = np.einsum("ij,ij->i", frames, frames)
    sums = np.convolve(powers, np.ones(span := min(_PAUSE, len(powers))), "valid")
    return (first + len(sums) - int(sums[::-1].argmin()) + span // 2) * speech.hop


def _steered(request: Request, speech: Speech) -> Request:
    untimed = [] if request.timed else [speech.no_timestamps]
    return replace(request, start=[*request.start, *untimed])


def _side_by_side(
    sounds: Sequence[Spectrogram | Clip], speech: Speech, request: Request
) -> Generator[Sequence[Request], Sequence[Written], list[Transcript]]:
    """In each sound, a window starts where the last whole segment of the one before it ended."""
    found, heard = [Transcript(request.start, request.timed) for _ in sounds], [0] * len(sounds)
    while going := [index for index, sound in enumerate(sounds) if heard[index] < sound.frames]:
        windows = ({"input_features": sounds[index].window(heard[index])} for index in going)
        asked = [
            replace(request, inputs=inputs, start=found[index].start)
            for index, inputs in zip(going, windows, strict=True)
        ]
        for index, written in zip(going, (yield asked), strict=True):
            own, first = found[index], heard[index]
            frames = min(speech.frames, sounds[index].frames - first)
            segments, covered = _segments(written.tokens, speech, frames)
            own.segments += (Segment(first + a, first + b, tokens) for a, b, tokens in segments)
            own.start = written.start
            own.reached_limit |= written.reached_limit
            heard[index] += covered if covered > 0 else frames
    return found


def _segments(
    tokens: Sequence[int], speech: Speech, frames: int
) -> tuple[list[tuple[int, int, Sequence[int]]], int]:
    """Split a window's tokens where two timestamps meet, and tell how many frames they cover.

    Words that no timestamp closes are left for the next window.
    """
    zero = speech.no_timestamps + 1

    def frame_of(token: int) -> int:
        return (token - zero) * speech.frames_per_stamp

    stamped = [token >= zero for token in tokens]
    cuts = [at for at in range(1, len(tokens)) if stamped[at - 1] and stamped[at]]
    if not cuts:
        last = next((token for token in reversed(tokens) if token >= zero), zero)
        whole = frames - frames % speech.frames_per_stamp
        return [(0, frame_of(last) or whole, tokens)], frames
    is_closed = stamped[-2:] == [False, True]
    cuts += [len(tokens)] if is_closed else []
    found = [
        (max(frame_of(tokens[begin]), 0), frame_of(tokens[end - 1]), tokens[begin:end])
        for begin, end in zip([0, *cuts], cuts, strict=False)
    ]
    return found, frames if is_closed else found[-1][1]
