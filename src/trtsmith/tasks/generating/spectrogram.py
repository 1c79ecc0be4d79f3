"""The log-mel spectrogram of a recording of any length, one window at a time."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from trtsmith.core.files import Readable
from trtsmith.core.resources import usable_cores
from trtsmith.formats.generation import Speech
from trtsmith.tasks.data import audio
from trtsmith.tasks.data.ahead import in_order
from trtsmith.tasks.gpu.clips import GpuClip, Listener

_DEPTH = 8  # How many powers of ten below the loudest value still count.
_BLOCKS = 6  # That a long recording's window is computed in.
_THREADS = 4
_FEW_FRAMES = 10  # For a product of so few, BLAS starts no threads that would compete with ours.


class Spectrogram:
    """That of more than a window. Its loudest value sets the floor, so it is read twice."""

    def __init__(self, file: Readable, speech: Speech) -> None:
        self._file, self._speech, self.samples = file, speech, 0
        self._levels, self._size = Levels(speech), speech.frames * speech.hop // _BLOCKS + 1
        self.frames, loudest = 0, -np.inf
        for block in self._blocks():
            self.frames, loudest = self.frames + block.shape[1], max(loudest, block.max())
        self._floor = np.float32(loudest - _DEPTH)
        self._rest = self._blocks()
        self._held, self._held_from = np.zeros((len(speech.filters), 0), np.float32), 0

    def window(self, start: int) -> np.ndarray:
        """Return the window from this frame on. No later call may start earlier."""
        size = self._speech.frames
        while self._held_from + self._held.shape[1] < start + size:
            if (block := next(self._rest, None)) is None:
                break
            self._held = np.hstack([self._held, block])
        self._held, self._held_from = self._held[:, start - self._held_from :], start
        levels = (np.maximum(self._held[:, :size], self._floor) + 4) / 4
        return np.pad(levels, ((0, 0), (0, size - levels.shape[1])))

    def close(self) -> None:
        self._rest.close()

    def _sound(self) -> Iterator[np.ndarray]:
        self.samples = 0
        for piece in audio.pieces(self._file, self._speech.rate):
            self.samples += len(piece)
            yield from (piece[at : at + self._size] for at in range(0, len(piece), self._size))

    def _blocks(self) -> Generator[np.ndarray, None, None]:
        """The next window's are computed while the model hears this one."""
        return in_order(self._jobs(), _THREADS, ahead=_BLOCKS)

    def _jobs(self) -> Iterator[Callable[[], np.ndarray]]:
        """A frame is centred on its sample, and the sound is mirrored at both of its ends."""
        fft, hop = self._speech.fft, self._speech.hop
        pieces, length, ahead = list[np.ndarray](), 0, fft // 2
        for piece in self._sound():
            pieces, length = [*pieces, piece], length + len(piece)
            if length >= self._size + 3 * fft:
                held, ahead = np.pad(np.concatenate(pieces), (ahead, 0), "reflect"), 0
                count = (len(held) - 2 * fft) // hop
                yield functools.partial(self._levels, held, count)
                pieces, length = [held[count * hop :]], len(held) - count * hop
        held = np.pad(np.concatenate(pieces), (ahead, fft // 2), "reflect")
        yield functools.partial(self._levels, held, (len(held) - fft) // hop)


class Levels:
    """The logarithms of the first so many frames' powers, by band."""

    def __init__(self, speech: Speech) -> None:
        self._speech, self._filters = speech, np.array(speech.filters, np.float32).T.copy()
        self._taper = (speech.fft * np.hanning(speech.fft + 1)[:-1]).astype(np.float32)

    def __call__(self, sound: np.ndarray, count: int) -> np.ndarray:
        every = np.lib.stride_tricks.sliding_window_view(sound, self._speech.fft)
        # Only with a norm does NumPy compute in FP32. The taper makes up for it.
        waves = np.fft.rfft(every[:: self._speech.hop][:count] * self._taper, norm="forward")
        powers = np.zeros((count + -count % _FEW_FRAMES, waves.shape[1]), np.float32)
        np.square(np.abs(waves, out=powers[:count]), out=powers[:count])
        bands = powers.reshape(-1, _FEW_FRAMES, waves.shape[1]) @ self._filters
        bands = np.maximum(bands, np.float32(1e-10), out=bands).reshape(-1, bands.shape[2])
        return np.ascontiguousarray(np.log10(bands, out=bands)[:count].T)


class CpuClip:
    """The spectrogram of a sound that fits one window, and ends with silence.

    It is computed on the pool, and awaited only when it is read as an array.
    """

    def __init__(self, sound: np.ndarray, speech: Speech, levels: Levels, pool: Executor) -> None:
        def compute() -> np.ndarray:
            filled = np.pad(sound, (0, speech.frames * speech.hop - len(sound)))
            found = levels(np.pad(filled, speech.fft // 2, "reflect"), speech.frames)
            return (np.maximum(found, found.max() - _DEPTH) + 4) / 4

        self.samples, self.frames = len(sound), -(-len(sound) // speech.hop)
        self._whole = pool.submit(compute)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._whole.result()

    def window(self, start: int) -> Any:
        return np.pad(self._whole.result()[:, start:], ((0, 0), (0, start))) if start else self


Clip = CpuClip | GpuClip


@contextlib.contextmanager
def making_clips(
    speech: Speech, listener: Listener | None
) -> Iterator[Callable[[np.ndarray], Clip]]:
    if listener:
        yield listener.clip
        return
    with ThreadPoolExecutor(usable_cores(), "trtsmith-spectrogram") as pool:
        levels = Levels(speech)
        yield lambda sound: CpuClip(sound, speech, levels, pool)


@contextlib.contextmanager
def whole_spectrogram(
    file: Readable, speech: Speech, listener: Listener | None
) -> Iterator[tuple[Spectrogram | Clip, int]]:
    """Give it with the count of its samples. A short sound is filled up to a window."""
    size = speech.frames * speech.hop
    if len(start := audio.decode(file, speech.rate, size + 1)) > size:
        with contextlib.closing(Spectrogram(file, speech)) as long:
            yield long, long.samples
    else:
        with making_clips(speech, listener) as clip_of:
            yield clip_of(np.pad(start, (0, size - len(start)))), len(start)
