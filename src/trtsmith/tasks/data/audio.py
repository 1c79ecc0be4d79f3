"""Sound files as batches, through PyAV and the model's own feature extractor."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import LARGEST_SIZE
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.processor import Processor
from trtsmith.tasks.data import media
from trtsmith.tasks.data.audio_damage import stated_seconds, whole_frames
from trtsmith.tasks.data.lengths import Item, Lengths
from trtsmith.tasks.data.limits import MAX_AUDIO_SECONDS

_FORMATS = "aac,aiff,flac,matroska,mov,mp3,ogg,wav"


def read_sounds(
    files: Sequence[Path],
    processor: Processor,
    lengths: Lengths,
    note: Callable[[str], None],
    damaged: Callable[[Path, InputError], None],
    truncate: bool,
) -> Iterator[tuple[Arrays, list[Item]]]:
    extractor = _extractor(processor)
    most = MAX_AUDIO_SECONDS * (rate := extractor.sampling_rate)
    if lengths.names[0] == "input_values":
        most = min(most, lengths.longest)
    most = processor.longest or most  # The extractor itself cuts there.

    def item(file: Path) -> Item:
        sound = decode(file, rate, most + 1)
        details: dict[str, Any] = {"seconds": round(len(sound) / rate, 3)}
        if len(sound) > most:
            if not (truncate or processor.longest):
                raise InputError(
                    f"'{file}' is longer than the {most / rate:g} seconds that the model takes. "
                    "Split it, build with a longer range, or add --truncate."
                )
            details = {"seconds": round(_seconds(file), 3), "truncated": True}
            note(f"The model hears only the first {most / rate:g} seconds of longer sounds.")
        found = extractor(sound[:most], sampling_rate=rate)
        return Item(file, details, {name: np.asarray(found[name][0]) for name in lengths.names})

    def items() -> Iterator[Item]:
        for file in files:
            try:
                yield item(file)
            except InputError as error:
                damaged(file, error)

    return lengths.batches(items(), extractor.padding_value if processor.pads else None)


def _extractor(processor: Processor) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise UnavailableError(
            "Audio needs the model's extractor: pip install transformers"
        ) from error
    settings = dict(processor.extractor or {})
    name = str(settings.get("feature_extractor_type"))
    found = getattr(transformers, name, None) if name.endswith("FeatureExtractor") else None
    if found is None:
        raise UnavailableError(
            f"transformers {transformers.__version__} has no {name!r}. Upgrade it, or save the "
            "model's inputs in an .npz."
        )
    return found.from_dict(settings)


def decode(file: Path, rate: int, most: int = LARGEST_SIZE) -> np.ndarray:
    """Return the mean of a file's channels, from -1 to 1, at this rate: at most so many values."""
    parts, count = list[np.ndarray](), 0
    with _opened(file) as stream:
        for part in _resampled(whole_frames(file, stream), rate):
            parts.append(part)
            if (count := count + len(part)) >= most:
                break
    if not count:
        raise InputError(f"'{file}' holds no audio. Remove it.")
    return np.concatenate(parts)[:most]


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    with media.opened(file, _FORMATS, "audio that can be read") as container:
        if not container.streams.audio:
            raise InputError(f"'{file}' holds no audio. Remove it.")
        yield container.streams.audio[0]


def _resampled(frames: Iterator[Any], rate: int) -> Iterator[np.ndarray]:
    """The rate and the channels may change within a file, as where two were joined."""
    for _, alike in itertools.groupby(
        frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)
    ):
        resampler = media.pyav().AudioResampler("fltp", rate=rate)
        for frame in itertools.chain(alike, [None]):
            yield from (part.to_ndarray().mean(0) for part in resampler.resample(frame))


def _seconds(file: Path) -> float:
    with _opened(file) as stream:
        ticks = (packet.duration or 0 for packet in stream.container.demux(stream))
        return stated_seconds(stream) or float(sum(ticks) * stream.time_base)
