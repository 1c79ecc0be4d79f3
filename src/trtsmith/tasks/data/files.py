"""Reads a file or a folder of one kind as batches of named arrays."""

import contextlib
import copy
import logging
import os
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtsmith.core.files import PathLike, Readable, existing_file
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec, by_name, some_names
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import Steps
from trtsmith.tasks.data import media, numpy_files, videos
from trtsmith.tasks.data.ahead import read_ahead
from trtsmith.tasks.data.audio import read_sounds
from trtsmith.tasks.data.contents import Contents
from trtsmith.tasks.data.finding import find
from trtsmith.tasks.data.lanes import Place, in_turns
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.lengths import Lengths, Order
from trtsmith.tasks.data.lines import Record, count_records, records
from trtsmith.tasks.data.reading import Log, Reading
from trtsmith.tasks.data.text import read_texts
from trtsmith.tasks.steps.placement import Placement
from trtsmith.tasks.steps.windows import Tiles

if TYPE_CHECKING:
    from trtsmith.tasks.data.preparing import Preparer
    from trtsmith.tasks.data.stacking import Stack

log = logging.getLogger(__name__)

PICTURES: tuple[str, ...] = ("images", "videos")
_PICTURES_AHEAD, _VIDEOS_AT_ONCE = 2, 8
_NOTING = threading.Lock()


class Batch(dict[str, Any]):
    """Arrays by input name. They are valid until the next batch is asked for."""

    files: Sequence[Readable] = ()  # The file of all of its samples, or of each.
    origins: Sequence[str] = ()  # Their names within the folder.
    details: Sequence[Mapping[str, Any]] = ()  # For each sample, which one of its file it is.
    placements: Sequence[Placement | None] = ()  # For each picture, where it lies in the input.
    contents = Contents()  # For each text or sound, what it was before the padding.
    # If its texts were sorted. The lists above are then of all that were sorted together.
    order: Order | None = None
    copies = 0  # How many pictures at its end only fill it up.
    lane: Place | None = None  # If its video is read beside others.
    grid: Any = None  # A volume's.
    tiles: Tiles | None = None  # Which of its windows these are, if it is cut into some.


class Files:
    """A file or a folder of one kind, and how its content becomes inputs."""

    def __init__(
        self, path: PathLike, how: Preprocessing, steps: Steps | None, reading: Reading
    ) -> None:
        """`steps` are the model's."""
        self.path, self.how, self.steps, self._reading = Path(path), how, steps, reading
        self.is_folder, self.notes, self.skipped = os.path.isdir(path), list[str](), list[str]()
        self.files, self._noted, self._is_quiet = list[Path](), set[str](), False
        folder = self.path if self.is_folder else self.path.parent
        self._name_start = len(str(folder / "x")) - 1
        self._most_frames: int | None = None  # Of each video.
        self.decoders = set[str]()  # Those that its pictures have come from.
        self._find()

    def _find(self) -> None:
        processor = self._reading.processor
        kind, files, others = find(
            self.path, processor.reads if processor else None, bool(self.how.modalities)
        )
        self.kind = kind
        for file in files:
            try:
                self.files.append(existing_file(file, "data file"))
            except InputError as error:
                self._damaged(file, error)
        self._leave_out("Files of other kinds", others)
        if kind == "videos":
            media.pyav()
        if kind == "volumes":
            from trtsmith.tasks.data.volumes import find_cases

            self._cases, strays = find_cases(files, self.how.modalities)
            self._leave_out("Cases with none of the --modalities", strays)

    @property
    def is_one_item(self) -> bool:
        return False

    @property
    def _sources(self) -> Sequence[Readable]:
        """Its images or sounds."""
        return self.files

    def records(self) -> Iterator[tuple[Readable, Record | InputError]]:
        return (
            (file, each) for file in self.files for each in records(file, self._reading.columns)
        )

    @contextlib.contextmanager
    def _opening(self, file: Path) -> Iterator[None]:
        """Take a bad input in the block for damage of this file."""
        try:
            yield
        except InputError as error:
            self._damaged(file, error)

    def _damaged(self, file: Readable, error: InputError) -> None:
        if self._reading.skip_damaged:
            if self.kind != "text" or self.skipped[-1:] != [self._name(file)]:
                self.skipped.append(self._name(file))
            self._note(f"Skipped: {error}")
            return
        if self._reading.skip_damaged is not None and (self.is_folder or self.kind == "text"):
            what = "lines" if self.kind == "text" else "files"
            error.args = (f"{error} Or go on past such {what} with --skip-damaged.",)
        raise error

    def _leave_out(self, what: str, paths: Sequence[Path]) -> None:
        if paths:
            self._note(f"{what} are left out ({len(paths)}): {some_names(map(self._name, paths))}.")

    def _note(self, note: str) -> None:
        with _NOTING:
            if note not in self._noted and not self._is_quiet:
                self._noted.add(note)
                self.notes.append(note)
                log.warning("%s", note)

    def _name(self, file: Readable) -> str:
        assert isinstance(file, Path)
        return str(file)[self._name_start :].replace(os.sep, "/")

    def read_as(self, reading: Reading, most: int | None) -> None:
        """Change a copy's reading. A trial of at `most` so many files keeps no notes."""
        self._reading = reading
        if most is not None:
            self._reading, self.files = replace(reading, skip_damaged=True), self.files[:most]
            self.decoders, self.skipped, self._is_quiet = set(), [], True

    def thinned(self, most: int) -> "Files":
        """Return at most so many files or frames, evenly spread. Of volumes, an eighth as many."""

        def spread(items: list[Any], count: int) -> list[Any]:
            return (
                [items[i * len(items) // count] for i in range(count)]
                if len(items) > count
                else items
            )

        fewer = copy.copy(self)
        fewer.files = spread(self.files, most)
        fewer._most_frames = most // max(len(fewer.files), 1)
        if self.kind == "volumes":
            fewer._cases = dict(spread(list(self._cases.items()), max(most // 8, 1)))
        return fewer

    def expected_items(self) -> int:
        """Count the files or the texts, or estimate the frames of videos."""
        if self.kind == "text":
            return sum(map(count_records, self.files))
        is_video = self.kind == "videos"
        return sum(map(videos.stated_frames, self.files)) if is_video else len(self.files)

    def batches(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Batch]:
        readers = {"arrays": self._arrays, "volumes": self._volumes}
        readers |= {"images": self._images, "videos": self._videos}
        readers |= dict.fromkeys(("text", "audio"), self._processed)
        return readers[str(self.kind)](specs, profiles)

    def _arrays(self, specs: Sequence[TensorSpec], _: Sequence[Profile]) -> Iterator[Batch]:
        for file in self.files:
            with contextlib.ExitStack() as stack, self._opening(file):
                named = numpy_files.open_named(file, specs, stack)
                for array in named.values() if self._reading.skip_damaged else ():
                    array.require_whole()  # Once some of its rows have run, it is too late.
                yield self._batch(named, [file])

    def _volumes(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Batch]:
        from trtsmith.tasks.data.volumes import read_volume, volume_batches

        layout, alone = Layout.of(specs, profiles, [4, 5]), len(self._cases) == 1
        for case, parts in self._cases.items():
            with self._opening(case):
                volume, grid = read_volume(case, parts, layout, self.how, alone)
                for array, tiles in volume_batches(volume, layout, profiles, self.how):
                    yield self._batch({specs[0].name: array}, [case], grid=grid, tiles=tiles)

    def _preparer(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> "Preparer":
        from trtsmith.tasks.data.preparing import Preparer

        layout, reading = Layout.of(specs, profiles, [4]), self._reading
        if self.is_one_item:  # As an array, it can share a batch with those of other threads.
            reading = replace(reading, card=None)
        return Preparer(layout, self.how, self.steps, profiles, self._note, reading)

    def _images(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Batch]:
        from trtsmith.tasks.data.pictures import read_images
        from trtsmith.tasks.data.stacking import stacks

        preparer, reading, count = (
            self._preparer(specs, profiles),
            self._reading,
            len(self._sources),
        )
        layout = (
            preparer.layout.for_many(count)
            if reading.may_pad and preparer.card
            else preparer.layout
        )
        found = read_images(self._sources, preparer, reading.gpu_decodes)
        batches = (
            self._stack(specs, s) for s in stacks(found, layout, reading.may_pad, self._damaged)
        )
        return batches if count == 1 else read_ahead(batches, _PICTURES_AHEAD)

    def _videos(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Batch]:
        from trtsmith.tasks.data.pictures import read_videos
        from trtsmith.tasks.data.stacking import stacks

        preparer, reading, damage = self._preparer(specs, profiles), self._reading, dict[Any, Any]()
        width = (
            min(len(self.files), _VIDEOS_AT_ONCE) if reading.side_by_side and preparer.card else 1
        )

        def batches(files: Sequence[Path], damaged: Any) -> Generator[Batch, None, None]:
            found = read_videos(files, preparer, self._most_frames, reading.gpu_decodes, width)
            for stack in stacks(found, preparer.layout, reading.may_pad, damaged):
                yield self._stack(specs, stack)

        def ended(lane: int) -> None:
            if (file := self.files[lane]) in damage:
                self._damaged(file, damage.pop(file))

        if width <= 1:
            yield from read_ahead(batches(self.files, self._damaged), _PICTURES_AHEAD)
            return
        lanes = (batches([file], damage.__setitem__) for file in self.files)
        with contextlib.closing(in_turns(lanes, width, ended)) as turns:
            for batch, place in turns:
                batch.lane = place
                yield batch

    def _stack(self, specs: Sequence[TensorSpec], stack: "Stack") -> Batch:
        files, details, _, placements, decoders = zip(*stack.pictures, strict=True)
        self.decoders.update(filter(None, decoders))
        facts = {"details": details, "placements": placements}
        batch = self._batch({specs[0].name: stack.inputs}, files, **facts)
        batch.copies = len(stack.inputs) - len(files)
        return batch

    def _processed(
        self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]
    ) -> Iterator[Batch]:
        reading, told = self._reading, Log(self._note, self._damaged)
        assert reading.processor is not None
        lengths = Lengths.of(specs, profiles, reading.processor.inputs)
        if self.kind == "text":
            overlap = None if self.steps and self.steps.decode else self.how.overlapping
            groups = read_texts(self.records(), reading, lengths, overlap, told)
        else:
            groups = (each for each in read_sounds(self._sources, reading, lengths, told))
        facts = Batch()  # Sorted batches share theirs.
        with contextlib.closing(groups):
            for named, contents, order in groups:
                if contents is not facts.contents:
                    files = contents.files
                    files = files[:1] if order and files.count(files[0]) == len(files) else files
                    facts = self._batch({}, files, details=contents.details, contents=contents)
                batch = Batch(by_name(named, specs))
                vars(batch).update(vars(facts), order=order)
                yield batch

    def _batch(self, named: dict[str, Any], files: Sequence[Readable], **facts: Any) -> Batch:
        batch = Batch(named)
        names = {id(file): file for file in files}  # A path is slow to hash.
        origins = {key: self._name(file) for key, file in names.items()}
        vars(batch).update(facts, files=files, origins=[origins[id(file)] for file in files])
        return batch
