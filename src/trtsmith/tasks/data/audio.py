"""Sound files as batches, through PyAV and the model's own feature extractor."""

import contextlib
import itertools
import numbers
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from trtsmith.core.files import InMemory, Readable
from trtsmith.core.shapes import LARGEST_SIZE
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.processor import Processor
from trtsmith.tasks.data import media
from trtsmith.tasks.data.audio_damage import stated_seconds, whole_frames
from trtsmith.tasks.data.contents import Item
from trtsmith.tasks.data.lengths import Group, Lengths
from trtsmith.tasks.data.limits import MAX_AUDIO_SECONDS
from trtsmith.tasks.data.reading import Log, Reading

_FORMATS = "aac,aiff,flac,matroska,mov,mp3,ogg,wav"
_HIGHEST_RATE = 1 << 20


def read_sounds(
    files: Sequence[Readable], reading: Reading, lengths: Lengths, log: Log
) -> Iterator[Group]:
    processor = reading.processor
    assert processor is not None
    extractor = _extractor(processor)
    most = MAX_AUDIO_SECONDS * (rate := extractor.sampling_rate)
    if lengths.names[0] == "input_values":
        most = min(most, lengths.longest)
    most = processor.longest or most  # The extractor itself cuts there.

    def item(file: Readable) -> Item:
        sound = decode(file, rate, most + 1)
        details: dict[str, Any] = {"seconds": round(len(sound) / rate, 3)}
        if len(sound) > most:
            if not (reading.truncate or processor.longest):
                raise InputError(
                    f"'{file}' is longer than the {most / rate:g} seconds that the model takes. "
                    "Split it, build with a longer range, or add --truncate."
                )
            details = {"seconds": round(_seconds(file), 3), "truncated": True}
            log.note(f"The model hears only the first {most / rate:g} seconds of longer sounds.")
        found = extractor(sound[:most], sampling_rate=rate)
        return Item(file, details, {name: np.asarray(found[name][0]) for name in lengths.names})

    def items() -> Iterator[Item]:
        for file in files:
            try:
                yield item(file)
            except InputError as error:
                log.damaged(file, error)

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


def decode(file: Readable, rate: int, most: int = LARGEST_SIZE) -> np.ndarray:
    """Return the mean of a file's channels, from -1 to 1, at this rate: at most so many values."""
    parts, count = list[np.ndarray](), 0
    with contextlib.closing(pieces(file, rate)) as found:
        for part in found:
            parts.append(part)
            if (count := count + len(part)) >= most:
                break
    return np.concatenate(parts)[:most]


def pieces(file: Readable, rate: int) -> Generator[np.ndarray, None, None]:
    """Yield the same as `decode`, piece by piece. A piece may be the caller's own array."""
    count = 0
    with contextlib.ExitStack() as stack:
        if pair := _in_hand(file):
            frames = _as_frames(*pair)
        else:
            frames = whole_frames(file, stack.enter_context(_opened(file)))
        for part in [pair[0]] if pair and pair[1] == rate else _resampled(frames, rate):
            with np.errstate(all="ignore"):  # The sum is the quicker test, but it may overflow.
                if not (np.isfinite(np.einsum("i->", part)) or np.isfinite(part).all()):
                    raise InputError(f"'{file}' holds NaN or infinity. Replace those samples.")
            count += len(part)
            yield part
    if not count:
        raise InputError(f"'{file}' holds no audio. Remove it.")


def _in_hand(file: Readable) -> tuple[np.ndarray, int] | None:
    """Return the mean of the channels of `(samples, rate)`, from -1 to 1, and that rate."""
    if not (isinstance(file, InMemory) and isinstance(file.content, tuple)):
        return None
    try:
        samples, rate = np.asarray(file.content[0]), file.content[1]
    except (TypeError, ValueError) as error:
        raise InputError(f"The samples of '{file}' are no array: {error} Give NumPy's.") from error
    if not (isinstance(rate, numbers.Real) and 0 < float(rate) <= _HIGHEST_RATE and rate % 1 == 0):
        raise InputError(f"'{file}' has no whole rate in hertz. Give (samples, rate).")
    is_pcm = samples.dtype in (np.int16, np.int32)
    if samples.ndim not in (1, 2) or not (is_pcm or samples.dtype.kind == "f"):
        raise InputError(
            f"'{file}' has {samples.dtype} of shape {samples.shape}. Give floats from -1 to 1, or "
            "INT16 or INT32, by time and perhaps by channel."
        )
    levels = samples.astype(np.float32, copy=False)
    if is_pcm:
        levels /= -float(np.iinfo(samples.dtype).min)
    is_mixed = levels.ndim == 1 or not levels.size
    return levels.ravel() if is_mixed else levels.mean(int(np.argmin(levels.shape))), int(
        float(rate)
    )


def _as_frames(levels: np.ndarray, rate: int) -> Iterator[Any]:
    for start in range(0, len(levels), rate):
        part = np.ascontiguousarray(levels[None, start : start + rate])
        frame = media.pyav().AudioFrame.from_ndarray(part, "fltp", "mono")
        frame.sample_rate = rate
        yield frame


@contextlib.contextmanager
def _opened(file: Readable) -> Iterator[Any]:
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


def _seconds(file: Readable) -> float:
    if pair := _in_hand(file):
        return len(pair[0]) / pair[1]
    with _opened(file) as stream:
        ticks = (packet.duration or 0 for packet in stream.container.demux(stream))
        return stated_seconds(stream) or float(sum(ticks) * stream.time_base)
