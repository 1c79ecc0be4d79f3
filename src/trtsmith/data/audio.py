"""Sound files as batches, through PyAV and the model's own feature extractor."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.files import unreadable
from trtsmith.core.processor import Processor
from trtsmith.data.lengths import Item, Lengths
from trtsmith.errors import InputError, UnavailableError

# FFmpeg goes by a file's content, and would follow a playlist to other files or to the network.
_LOCAL_ONLY = {
    "format_whitelist": "aac,aiff,flac,matroska,mov,mp3,ogg,wav",
    "protocol_whitelist": "file",
}


def read_sounds(
    files: Sequence[Path],
    processor: Processor,
    lengths: Lengths,
    note: Callable[[str], None],
    damaged: Callable[[Path, InputError], None],
) -> Iterator[tuple[Arrays, list[Item]]]:
    extractor = _extractor(processor)
    rate, most = extractor.sampling_rate, processor.longest

    def items() -> Iterator[Item]:
        for file in files:
            try:
                sound = decode(file, rate)
            except InputError as error:
                damaged(file, error)
                continue
            details: dict[str, Any] = {"seconds": round(len(sound) / rate, 3)}
            if most and len(sound) > most:
                details["truncated"] = True
                note(f"The model hears only the first {most / rate:g} seconds of longer sounds.")
            found = extractor(sound, sampling_rate=rate)
            yield Item(file, details, {name: np.asarray(found[name][0]) for name in lengths.names})

    return lengths.batches(items(), extractor.padding_value if processor.pads else None)


def _extractor(processor: Processor) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise UnavailableError(
            "Sound needs the model's extractor: pip install transformers"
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


def decode(file: Path, rate: int) -> np.ndarray:
    """Return the mean of a file's channels, from -1 to 1, at this sampling rate."""
    try:
        import av
    except ImportError as error:
        raise UnavailableError("Sound files need PyAV: pip install av") from error
    try:
        with (
            file.open("rb") as content,
            av.open(content, container_options=_LOCAL_ONLY, metadata_errors="replace") as container,
        ):
            if not container.streams.audio:
                raise InputError(f"'{file}' holds no sound. Remove it.")
            resampler = av.AudioResampler("fltp", rate=rate)
            parts = [
                part.to_ndarray().mean(0)
                for frame in itertools.chain(container.decode(audio=0), [None])
                for part in resampler.resample(frame)
            ]
    except (av.FFmpegError, OSError) as error:
        raise unreadable(file, "a sound that can be read") from error
    if not parts:
        raise InputError(f"'{file}' holds no sound. Remove it.")
    return np.concatenate(parts)
