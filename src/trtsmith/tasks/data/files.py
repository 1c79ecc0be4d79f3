"""Reads a file or a folder of one kind as batches of named arrays."""

import contextlib
import copy
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtsmith.core.files import PathLike, Readable, existing_file
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec, by_name, some_names
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import Steps
from trtsmith.tasks.data import media, numpy_files, videos
from trtsmith.tasks.data.audio import read_sounds
from trtsmith.tasks.data.contents import Contents
from trtsmith.tasks.data.finding import find
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.lengths import Lengths, Order
from trtsmith.tasks.data.lines import Record, count_records, records
from trtsmith.tasks.data.reading import Log, Reading
from trtsmith.tasks.data.text import read_texts
from trtsmith.tasks.steps.placement import Placement
from trtsmith.tasks.steps.windows import Tiles

log = logging.getLogger(__name__)

PICTURES: tuple[str, ...] = ("images", "videos")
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
        self.files, self._noted = list[Path](), set[str]()
        self._most_frames: int | None = None  # Of each video.
        self._find()

    def _find(self) -> None:
        processor = self._reading.processor
        kind, files, others = find(
            self.path, processor.reads if processor else None, bool(self.how.modalities)
        )
        self.kind = kind
        for file in files:
            with self._opening(file):
                self.files.append(existing_file(file, "data file"))
        self._leave_out("Files of other kinds", others)
        if kind == "videos":
            media.pyav()
        if kind == "volumes":
            from trtsmith.tasks.data.volumes import find_cases

            self._cases, strays = find_cases(files, self.how.modalities)
            self._leave_out("Cases with none of the --modalities", strays)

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
            if self.skipped[-1:] != [self._name(file)]:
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
            if note not in self._noted:
                self._noted.add(note)
                self.notes.append(note)
                log.warning("%s", note)

    def _name(self, file: Readable) -> str:
        assert isinstance(file, Path)
        return file.relative_to(self.path if self.is_folder else self.path.parent).as_posix()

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
        readers |= dict.fromkeys(PICTURES, self._pictures)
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

    def _pictures(
        self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]
    ) -> Iterator[Batch]:
        from trtsmith.tasks.data.images import Preparer
        from trtsmith.tasks.data.pictures import frame_jobs, image_jobs, picture_batches

        layout = Layout.of(specs, profiles, [4])
        preparer = Preparer(
            layout, self.how, self.steps, profiles, self._note, self._reading.processor
        )
        if self.kind == "videos":
            jobs = frame_jobs(self.files, preparer, self._most_frames)
        else:
            jobs = image_jobs(self._sources, preparer)
        is_one = self.kind == "images" and len(self._sources) == 1
        with contextlib.closing(
            picture_batches(jobs, is_one, preparer.layout, self._damaged)
        ) as batches:
            for array, pictures in batches:
                files, details, _, placements = zip(*pictures, strict=True)
                named = {specs[0].name: array}
                yield self._batch(named, files, details=details, placements=placements)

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
        names = {file: self._name(file) for file in set(files)}
        vars(batch).update(facts, files=files, origins=[names[file] for file in files])
        return batch
