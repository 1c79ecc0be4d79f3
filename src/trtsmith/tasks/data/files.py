"""Reads a file or a folder of one kind as batches of named arrays."""

import contextlib
import copy
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtsmith.core.files import PathLike, existing_file
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec, by_name, some_names
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.processor import Processor
from trtsmith.formats.records import Steps
from trtsmith.tasks.data import media, numpy_files, videos
from trtsmith.tasks.data.audio import read_sounds
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.lengths import Item, Lengths
from trtsmith.tasks.data.lines import count_lines
from trtsmith.tasks.data.text import read_texts
from trtsmith.tasks.steps.placement import Placement

log = logging.getLogger(__name__)

_CLUTTER = re.compile(r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini", re.DOTALL)
_KINDS = {
    "arrays": r"\.np[yz]$",
    "images": r"\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|p[bgp]m|png|tiff?|webp)$",
    "volumes": r"\.nii(\.gz)?$",
    "videos": r"\.(3gp|asf|avi|flv|h26[45]|hevc|m2?ts|m4v|mkv|mov|mp4|mpe?g|mxf|ogv|ts|webm|wmv)$",
}
# These are data only for a model whose processor reads them.
_PROCESSED = {
    "text": r"\.(txt|jsonl|ndjson)$",
    "audio": r"\.(aac|aiff?|flac|m4a|mp3|og[ag]|opus|wav)$",
}
_IN_WORDS = {"text": "text (.txt, .jsonl)", "audio": "audio (such as .wav, .flac, .mp3)"}
# These often lie beside other data. A folder is of such a kind only if it holds no earlier one.
_LESSER_KINDS = ("audio", "text", "videos")
PICTURES = ("images", "videos")
_NOTING = threading.Lock()


class Batch(dict[str, Any]):
    """Arrays by input name. They are valid until the next batch is asked for."""

    files: Sequence[Path] = ()  # The file of all of its samples, or of each.
    origins: Sequence[str] = ()  # Their names within the folder.
    details: Sequence[Mapping[str, Any]] = ()  # For each sample, which one of its file it is.
    placements: Sequence[Placement | None] = ()  # For each picture, where it lies in the input.
    contents: Sequence[Item] = ()  # For each text or sound, what it was before the padding.
    grid: Any = None  # A volume's.


class Files:
    """A file or a folder of one kind, and how its content becomes inputs."""

    def __init__(
        self,
        path: PathLike,
        how: Preprocessing,
        steps: Steps | None = None,
        skip_damaged: bool | None = None,
        processor: Processor | None = None,
        truncate: bool = True,
    ) -> None:
        """`steps` are the model's. `skip_damaged` is None for a job that offers no such choice."""
        self.path, self.how, self.steps, self._skip_damaged = Path(path), how, steps, skip_damaged
        self.is_folder, self.notes, self.skipped = os.path.isdir(path), list[str](), list[str]()
        self._truncate, self._noted = truncate, set[str]()
        self._most_frames: int | None = None  # Of each video.
        found = list(_walk(self.path)) if self.is_folder else [existing_file(path, "data file")]
        by_kind: dict[str | None, list[Path]] = {}
        self._processor, kinds = processor, _KINDS
        if reads := processor.reads if processor else None:
            kinds = {"arrays": _KINDS["arrays"], reads: _PROCESSED[reads]}
        for file in found:
            kind = next((k for k, key in kinds.items() if re.search(key, file.name, re.I)), None)
            by_kind.setdefault(kind, []).append(file)
        if by_kind.pop(None, None) and not self.is_folder and numpy_files.is_numpy(self.path):
            by_kind = {"arrays": found}
        if how.modalities and "volumes" in by_kind:  # Beside them there may be previews.
            by_kind = {"volumes": by_kind["volumes"]}
        for kind in reversed(_LESSER_KINDS):
            if len(by_kind) > 1:
                by_kind.pop(kind, None)
        if len(by_kind) != 1:
            held = " and ".join(f"{kind} ({files[0].name})" for kind, files in by_kind.items())
            raise InputError(
                f"'{path}' holds {held or 'no kind of data that can be read'}. Give one kind: "
                f"arrays (.npy, .npz){_other_kinds(reads, found)}"
            )
        ((self.kind, files),) = by_kind.items()
        self.files = list[Path]()
        for file in files:
            with self._reading(file):
                self.files.append(existing_file(file, "data file"))
        self._leave_out("Files of other kinds", sorted(set(found) - set(files)))
        if self.kind == "videos":
            media.pyav()
        if self.kind == "volumes":
            from trtsmith.tasks.data.volumes import find_cases

            self._cases, strays = find_cases(files, how.modalities)
            self._leave_out("Cases with none of the --modalities", strays)

    @contextlib.contextmanager
    def _reading(self, file: Path) -> Iterator[None]:
        """Take a bad input in the block for damage of this file."""
        try:
            yield
        except InputError as error:
            self._damaged(file, error)

    def _damaged(self, file: Path, error: InputError) -> None:
        if self._skip_damaged:
            if self.skipped[-1:] != [self._name(file)]:
                self.skipped.append(self._name(file))
            self._note(f"Skipped: {error}")
            return
        if self._skip_damaged is not None and (self.is_folder or self.kind == "text"):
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

    def _name(self, file: Path) -> str:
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
            return sum(map(count_lines, self.files))
        is_video = self.kind == "videos"
        return sum(map(videos.stated_frames, self.files)) if is_video else len(self.files)

    def batches(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Batch]:
        readers = {"arrays": self._arrays, "volumes": self._volumes}
        readers |= dict.fromkeys(PICTURES, self._pictures)
        readers |= dict.fromkeys(_PROCESSED, self._processed)
        return readers[str(self.kind)](specs, profiles)

    def _arrays(self, specs: Sequence[TensorSpec], _: Sequence[Profile]) -> Iterator[Batch]:
        for file in self.files:
            with contextlib.ExitStack() as stack, self._reading(file):
                named = numpy_files.open_named(file, specs, stack)
                for array in named.values() if self._skip_damaged else ():
                    array.require_whole()  # Once some of its rows have run, it is too late.
                yield self._batch(named, [file])

    def _volumes(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Batch]:
        from trtsmith.tasks.data.volumes import read_volume

        layout, alone = Layout.of(specs, profiles, [4, 5]), len(self._cases) == 1
        for case, parts in self._cases.items():
            with self._reading(case):
                array, grid = read_volume(case, parts, layout, self.how, alone)
                yield self._batch({specs[0].name: array}, [case], grid=grid)

    def _pictures(
        self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]
    ) -> Iterator[Batch]:
        from trtsmith.tasks.data.images import Preparer
        from trtsmith.tasks.data.pictures import frame_jobs, image_jobs, picture_batches

        if self._processor and self._processor.picture_fault:
            raise InputError(
                f"'{self.path}' holds pictures, and trtsmith cannot prepare them as this model's "
                f"own processor does: a trial gave {self._processor.picture_fault}. Run that "
                "processor yourself, and give --data an .npz. Or build with your own --fit."
            )
        layout = Layout.of(specs, profiles, [4])
        preparer = Preparer(layout, self.how, self.steps, profiles, self._note)
        if self.kind == "videos":
            jobs = frame_jobs(self.files, preparer, self._most_frames)
        else:
            jobs = image_jobs(self.files, preparer)
        with contextlib.closing(picture_batches(jobs, preparer.layout, self._damaged)) as batches:
            for array, pictures in batches:
                files, details, _, placements = zip(*pictures, strict=True)
                named = {specs[0].name: array}
                yield self._batch(named, files, details=details, placements=placements)

    def _processed(
        self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]
    ) -> Iterator[Batch]:
        assert self._processor is not None
        read = read_texts if self.kind == "text" else read_sounds
        lengths = Lengths.of(specs, profiles, self._processor.inputs)
        told = self._note, self._damaged
        for named, items in read(self.files, self._processor, lengths, *told, self._truncate):
            files, details = [each.file for each in items], [each.details for each in items]
            yield self._batch(by_name(named, specs), files, details=details, contents=items)

    def _batch(self, named: dict[str, Any], files: Sequence[Path], **facts: Any) -> Batch:
        batch = Batch(named)
        vars(batch).update(facts, files=files, origins=list(map(self._name, files)))
        return batch


def _other_kinds(reads: str | None, found: Sequence[Path]) -> str:
    """End the list of the kinds of data that the model takes."""
    if reads:
        return f" or {_IN_WORDS[reads]}."
    kinds = ", images (such as .png, .jpg, .tif), videos (such as .mp4) or NIfTI (.nii, .nii.gz)."
    if any(re.search(key, file.name, re.I) for key in _PROCESSED.values() for file in found):
        kinds += " Text and audio need a model that brings its processor: hf:// or a saved folder."
    return kinds


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files in order of name, without what is hidden or what systems add."""

    def refuse(error: OSError) -> None:
        raise InputError(f"The folder '{error.filename}' cannot be read. Check its permissions.")

    seen = set()
    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(place))
        visible = (name for name in folders if not _CLUTTER.fullmatch(name))
        folders[:] = sorted(n for n in visible if os.path.realpath(Path(place, n)) not in seen)
        yield from (Path(place, name) for name in sorted(names) if not _CLUTTER.fullmatch(name))
