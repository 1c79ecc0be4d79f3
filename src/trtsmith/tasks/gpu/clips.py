"""The spectrogram of a sound that fits one window, made by `kernels.cu` in an engine's input."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtsmith.formats.generation import Speech
from trtsmith.runtime.cuda import check, driver
from trtsmith.runtime.deferred import Card, Deferred
from trtsmith.tasks.gpu.launching import aligned, launch

_FIELDS = 13
_AT_ONCE = 8  # Frames that a thread transforms. The last threads read beyond the sound.


class Listener:
    """What all clips of a run share."""

    def __init__(self, card: Card, speech: Speech) -> None:
        self.card, self.speech = card, speech
        fft, frames, bands = speech.fft, speech.frames, len(speech.filters)
        turns = np.exp(2j * np.pi * np.arange(fft) / fft).view(np.float64)
        tables = [np.hanning(fft + 1)[:-1], turns, np.array(speech.filters).ravel()]
        self.tables = np.concatenate(tables).astype(np.float32)
        counts = [*map(len, tables), (frames + _AT_ONCE) * speech.hop + fft]
        counts += (fft // 2 + 1) * frames, bands * frames
        # In bytes, where the tables, the sound, the powers and the sums begin, and where all ends.
        self.places = [*itertools.accumulate((4 * n for n in counts), initial=aligned(8 * _FIELDS))]

    def clip(self, sound: np.ndarray) -> "GpuClip":
        return GpuClip(self, sound)


@dataclass
class GpuClip(Deferred):
    """It stands for a batch of one window, which ends with silence."""

    listener: Listener
    sound: np.ndarray
    first: int = 0  # The frame that the window begins at.

    def __post_init__(self) -> None:
        speech = self.listener.speech
        self.shape, self.dtype = (1, len(speech.filters), speech.frames), np.dtype(np.float32)
        self.samples, self.frames = len(self.sound), -(-len(self.sound) // speech.hop)

    def window(self, start: int) -> "GpuClip":
        return replace(self, first=start)

    def write(self, target: int, stream: Any, spare: Callable[[int], int]) -> Any:
        card, speech, places = self.listener.card, self.listener.speech, self.listener.places
        (_, bands, frames), (*begins, end) = self.shape, places
        orders, pinned = card.pinned.take((begins[4],), np.dtype(np.uint8))
        fields = [target, self.first, frames, speech.fft, speech.hop, bands, *begins, 0]
        orders[: 8 * _FIELDS].view(np.int64)[:] = fields
        orders[begins[0] : begins[3]].view(np.float32)[:] = self.listener.tables
        self._fill(orders[begins[3] :].view(np.float32))
        check(driver.cuMemcpyHtoDAsync(address := spare(end), pinned, orders.size, stream))
        threads = (speech.fft // 2 + 1) * -(-frames // _AT_ONCE), bands * frames, bands * frames
        for kernel, count in zip(("powers", "bands", "levels"), threads, strict=True):
            launch(card.context, kernel, count, 1, address, stream)
        return orders

    def _fill(self, room: np.ndarray) -> None:
        """A frame is centred on its sample, and the window is mirrored at both of its ends."""
        speech = self.listener.speech
        half, size = speech.fft // 2, speech.frames * speech.hop
        room[half : half + self.samples], room[half + self.samples :] = self.sound, 0
        room[:half] = room[2 * half : half : -1]
        room[half + size : 2 * half + size] = room[half + size - 2 : size - 2 : -1]
