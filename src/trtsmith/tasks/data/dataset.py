"""The user's data, in any of its forms, as batches that can be read again and again."""

import copy
import hashlib
import itertools
import math
import os
import pickle
import random
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtsmith.core.arrays import Arrays, as_array
from trtsmith.core.files import writing
from trtsmith.core.shapes import Profile
from trtsmith.core.state import start_of
from trtsmith.core.tensors import TensorSpec, by_name
from trtsmith.core.timing import Stopwatch
from trtsmith.errors import InputError
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.criteria import SampleLimit
from trtsmith.formats.options.groups import FOR_IMAGES, ModelOptions, Preprocessing
from trtsmith.formats.processor import Processor
from trtsmith.formats.records import Steps
from trtsmith.tasks.data import numpy_files
from trtsmith.tasks.data.cameras import Cameras, are_cameras
from trtsmith.tasks.data.files import PICTURES, Batch, Files
from trtsmith.tasks.data.items import Items, Neighbours, with_neighbours
from trtsmith.tasks.data.reading import Reading
from trtsmith.tasks.data.samples import cut_samples, is_blank, room_for, row_names
from trtsmith.tasks.data.text import prompt_of

LEAST_FOR_HOLDING_OUT = 16
_MOST_READ = 16  # Of an iterable's samples, for each that is drawn.
_MOST_FRAMES = 512
_FOR_CHECKING = Reading()


@dataclass(frozen=True)
class Split:
    """The samples that judge a calibrated graph, and the places of those that are held out."""

    judging: list[Arrays]
    held_out: frozenset[int]
    total: int
    sha256: str  # Of all samples.


class Dataset:
    def __init__(
        self,
        data: Any,
        given: Preprocessing | None = None,
        built: Manifest | None = None,
        *,
        read_once: bool = False,
        reading: Reading = _FOR_CHECKING,
    ) -> None:
        """Open a path, an array, a dict of arrays, or an iterable of those.

        Files are prepared as `given`, and else as for the engine that was `built`. What an iterable
        yields is kept on disk as it is read, unless it is to be `read_once`.
        """
        given = (given or Preprocessing()).part(Preprocessing)
        self._how = given.over(built.preprocessing if built else None)
        self._steps, self._reading = built.steps if built else None, reading
        if isinstance(data, str | os.PathLike | Mapping) or hasattr(data, "shape"):
            data = [data]
        self._parts: Iterable[Any]
        if is_live := read_once and are_cameras(data):
            self._parts = [Cameras(data, self._how, self._steps, reading)]
        elif isinstance(data, list | tuple):
            self._parts = list(map(self._opened, with_neighbours(data, reading.processor)))
        elif isinstance(data, Iterable):
            self._parts = data if read_once else _Replay(iter(data))
        else:
            raise InputError("data takes a path, an array, a dict of arrays, or an iterable.")
        if reading.drop_frames and not is_live:
            raise InputError("drop_frames is for cameras. Give a list of iterables of frames.")
        listed, self.is_live = self._parts if isinstance(self._parts, list) else [], is_live
        self._on_disk = [part for part in listed if isinstance(part, Files)]
        self.files: list[Path] = [file for part in self._on_disk for file in part.files]
        self.is_folder = len(listed) == len(self._on_disk) == 1 and listed[0].is_folder
        self.reading_time = Stopwatch()  # How long a run has waited for its batches.
        self._met = list[Files]()  # Those with notes, of the paths that an iterable yields.
        refuse_idle_options(given, {part.kind for part in self._on_disk}, reading)

    @property
    def kinds(self) -> set[str | None]:
        """The kinds of its files. None stands for arrays in memory, or for an iterable."""
        listed = self._parts if isinstance(self._parts, list) else [None]
        return {part.kind if isinstance(part, Files) else None for part in listed}

    @property
    def is_one_batch(self) -> bool:
        """Whether it is a single array, dict of arrays, or file of those."""
        one_part = isinstance(self._parts, list) and len(self._parts) == 1
        return one_part and len(self.files) < 2 and self.kinds <= {None, "arrays"}

    @property
    def is_one_item(self) -> bool:
        parts = self._parts if isinstance(self._parts, list) else []
        return len(parts) == 1 and isinstance(parts[0], Files) and parts[0].is_one_item

    @property
    def skipped(self) -> list[str]:
        """The damaged files that have been passed over."""
        return [name for part in (*self._on_disk, *self._met) for name in part.skipped]

    @property
    def decoders(self) -> list[str]:
        """What has decoded its pictures."""
        return sorted({name for part in (*self._on_disk, *self._met) for name in part.decoders})

    def expected_items(self) -> int:
        return sum(part.expected_items() for part in self._on_disk)

    @property
    def notes(self) -> list[str]:
        """What was left out of the files or taken for granted, as far as they have been read."""
        scale = self._how.notes if self.kinds & set(PICTURES) else ()
        return [*scale, *(note for part in (*self._on_disk, *self._met) for note in part.notes)]

    def prepared_as(self, how: Preprocessing, steps: Steps | None = None) -> "Dataset":
        """Return the same data, with its files prepared in this way for a model's steps."""
        other = copy.copy(self)
        other._how, other._steps = how, steps
        if isinstance(self._parts, list):
            other._parts = [copy.copy(p) if isinstance(p, Files) else p for p in self._parts]
            other._on_disk = [part for part in other._parts if isinstance(part, Files)]
            for part in other._on_disk:
                part.how, part.steps = how, steps
        return other

    def decoded_by(self, gpu: bool, most: int | None = None) -> "Dataset":
        """Return the same data with that decoder. Given the `most` files, it is only a trial."""
        other = self.prepared_as(self._how, self._steps)
        other._reading = replace(self._reading, gpu_decodes=gpu)
        for part in other._on_disk:
            part.read_as(other._reading, most)
        return other

    def _opened(self, part: Any) -> Any:
        if isinstance(part, str | os.PathLike):
            return Files(part, self._how, self._steps, self._reading)
        if isinstance(part, Neighbours):
            return Items(part, self._how, self._steps, self._reading)
        return part

    def _thinned(self, most: int, kind: str | None = None) -> "Dataset":
        """Return the data with at most so many items of each path, or only of those of one kind."""
        fewer = copy.copy(self)
        if isinstance(self._parts, list):
            fewer._parts = [
                p.thinned(most) if isinstance(p, Files) and kind in (None, p.kind) else p
                for p in self._parts
            ]
        return fewer

    def batches(
        self, specs: Sequence[TensorSpec], profiles: Sequence[Profile] = ()
    ) -> Generator[Batch, None, None]:
        """Yield the data as it was given. `profiles` give images their size.

        A model's own state is at its start, unless a dict of arrays holds it.
        """
        start = start_of(specs)
        own = [spec for spec in specs if spec.name not in start]
        ranges = [{n: axes for n, axes in each.items() if n not in start} for each in profiles]
        for given in self._parts:
            if isinstance(part := self._opened(given), Files):
                self.files += part.files if part is not given else ()
                batches = part.batches(own, ranges)
                yield from (_with(start, batch) for batch in batches) if start else batches
                if part is not given and (part.notes or not part.decoders <= set(self.decoders)):
                    self._met.append(part)
            else:
                named = part if isinstance(part, Mapping) else by_name(part, own)
                yield Batch(_as_arrays(by_name({**start, **named}, specs)))

    def first_arrays(self) -> list[TensorSpec]:
        """Describe the first batch, for a model that states no inputs. A bare array has no name."""
        part = self._opened(next(iter(self._parts), {}))
        if not isinstance(part, Files):
            named = _as_arrays(part if isinstance(part, Mapping) else {"": part})
            return [TensorSpec(name, a.dtype.name, a.shape) for name, a in named.items()]
        if part.kind == "arrays":
            return numpy_files.describe(part.files[0])
        return [TensorSpec("", "float32", (None,))]

    def samples(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Arrays]:
        """Yield every sample, but of videos only some frames: neighbours are much alike."""
        batches = self._thinned(_MOST_FRAMES, "videos").batches(specs, profiles)
        return (read() for read in cut_samples(batches, specs, profiles))

    def drawn_samples(
        self,
        specs: Sequence[TensorSpec],
        profiles: Sequence[Profile],
        limit: SampleLimit,
        together: bool = False,
    ) -> list[Arrays]:
        """Draw up to `limit` samples from all of the data, of which at most one is blank.

        An iterable may have no end, so only its start is drawn from.
        """
        most = _MOST_READ * limit.usual if isinstance(self._parts, _Replay) else None
        batches = self._thinned(max(2 * limit.usual, limit.most)).batches(specs, profiles)
        readers = cut_samples(batches, specs, profiles, together)
        chance, seen, room, blank = random.Random(0), 0, limit.most, list[Arrays]()
        drawn: list[tuple[int, Arrays]] = []
        for index, read in enumerate(itertools.islice(readers, most)):
            place = len(drawn) if len(drawn) < room else chance.randrange(seen + 1)
            if place < room and is_blank(sample := read()):
                blank = blank or [sample]
                continue
            seen += 1
            if place < room:
                drawn[place : place + 1], room = (
                    [(index, sample)],
                    min(room, room_for(sample, limit)),
                )
        ordered = [sample for _, sample in sorted(drawn, key=lambda pair: pair[0])]
        return ordered[: max(1, room - len(blank))] + blank[: room > 1 or not ordered]

    def drawn_calls(
        self, specs: Sequence[TensorSpec], profiles: Sequence[Profile], limit: SampleLimit
    ) -> list[Arrays]:
        """Draw samples of the rows that came together in arrays, if any did."""
        drawn = list[Arrays]()
        if self.kinds <= {None, "arrays"}:
            drawn = self.drawn_samples(specs, profiles, limit, together=True)
        if (rows := max(map(len, row_names(drawn)), default=0)) < 2:
            return []
        room = room_for(drawn[0], SampleLimit(math.ceil(limit.usual / rows), limit.most))
        return drawn[:: math.ceil(len(drawn) / room)]

    def split(
        self, specs: Sequence[TensorSpec], profiles: Sequence[Profile], limit: SampleLimit
    ) -> Split:
        """Draw up to `limit` samples evenly. Given enough, at most a quarter are held out."""
        chance, digest, total = random.Random(0), hashlib.sha256(), 0
        drawn: list[tuple[int, Arrays]] = []
        for total, sample in enumerate(self.samples(specs, profiles), 1):
            for array in sample.values():
                digest.update(repr(array.shape).encode() + array.tobytes())
            if len(drawn) < room_for(sample, limit):
                drawn.append((total - 1, sample))
            elif (place := chance.randrange(total)) < len(drawn):
                drawn[place] = total - 1, sample
        chance.shuffle(drawn)
        held_out = dict(drawn[: total // 4] if total >= LEAST_FOR_HOLDING_OUT else ())
        judging = list((held_out or dict(drawn)).values())
        return Split(judging, frozenset(held_out), total, digest.hexdigest())


def open_dataset(
    options: ModelOptions,
    how: Preprocessing,
    built: Manifest | None = None,
    processor: Processor | None = None,
) -> Dataset | None:
    """Open the data of a job that can do without. The source's processor comes before this one."""
    reading = Reading(options.processor or processor, options.columns, options.prompt)
    if options.data is not None:
        return Dataset(options.data, how, built, reading=reading)
    refuse_idle_options(how.part(Preprocessing), set(), reading)
    return None


def refuse_idle_options(given: Preprocessing, kinds: set[str], reading: Reading) -> None:
    """Refuse an option that the data ignores: the user would get other inputs than they meant."""
    own_images = reading.processor and reading.processor.takes_images
    suited = dict.fromkeys(FOR_IMAGES, PICTURES) | {
        "overlap": ("volumes", "text"),
        "columns": ("text",),
    }
    names = list((given.without_images() if own_images else given).given())
    for name in [*names, "columns"] if reading.columns else names:
        if kinds.isdisjoint(wanted := suited.get(name, ("volumes",))):
            also = "--uint8-image, or to " if name in ("mean", "std") else ""
            raise InputError(
                f"Options such as --{name.replace('_', '-')} apply to {also}{wanted[0]} in --data, "
                "and there are none. Leave it out."
            )
    if reading.prompt is not None:
        prompt_of(reading.processor or Processor(), reading.prompt)


def _with(arrays: Arrays, batch: Batch) -> Batch:
    batch.update(arrays)
    return batch


def _as_arrays(named: Mapping[str, Any]) -> Arrays:
    return {name: as_array(name, value) for name, value in named.items()}


class _Replay:
    """Repeats an iterator from a private file. It is read only as far as anyone has asked."""

    def __init__(self, parts: Iterator[Any]) -> None:
        self._parts, self._starts = parts, list[int]()
        with writing("a temporary file (see TMPDIR)"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def __iter__(self) -> Iterator[Any]:
        for index in itertools.count():
            if index == len(self._starts) and not self._store_next():
                return
            self._file.seek(self._starts[index])
            yield pickle.load(self._file)

    def _store_next(self) -> bool:
        if (part := next(self._parts, self)) is self:
            return False
        if not isinstance(part, str | os.PathLike):
            part = _as_arrays(part) if isinstance(part, Mapping) else as_array("data", part)
        with writing("a temporary file (see TMPDIR)"):
            self._starts.append(self._file.seek(0, os.SEEK_END))
            pickle.dump(part, self._file, protocol=5)
            self._file.flush()
        return True

    def __del__(self) -> None:
        self._file.close()
