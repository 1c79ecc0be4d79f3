import contextlib
import functools
import itertools
import logging
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.api.load import load
from trtsmith.core.arrays import Arrays
from trtsmith.core.files import PathLike, scratch_folder
from trtsmith.core.staging import Staging
from trtsmith.core.tensors import TensorSpec, some_names
from trtsmith.core.timing import Stopwatch
from trtsmith.errors import InputError
from trtsmith.formats.options.commands import RunSpec
from trtsmith.formats.options.options import takes
from trtsmith.runtime.generator import TextGenerator
from trtsmith.tasks.generating.answers import Answers
from trtsmith.tasks.generating.items import as_items, items_in
from trtsmith.tasks.generating.saving import SUBTITLES, require_format, save
from trtsmith.tasks.results.answers import Answerer
from trtsmith.tasks.results.calls import finished_calls, open_run_data
from trtsmith.tasks.results.decoders import with_its_decoder
from trtsmith.tasks.results.writers import JSON, VOLUMES, keeping_results, read_answers, writer_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    path: Path | None
    written: tuple[Path, ...]
    ran_on: str
    precision: str
    narrow_share: float | None  # Of the arithmetic, in that precision.
    outputs: tuple[TensorSpec, ...]
    notes: tuple[str, ...]
    samples: int  # How many pictures, frames or rows were run.
    seconds: float  # From the first file to the last answer.
    limited_by: str  # The stage that took longest: reading, the model, or writing.
    decoded_by: tuple[str, ...]  # Of pictures and frames: the CPU, nvJPEG or NVDEC.
    skipped: tuple[str, ...]  # The damaged files that were passed over, in whole or in part.
    _arrays: Arrays | None = field(repr=False, metadata={"json": False})
    _answers: list[dict[str, Any]] | None = field(repr=False, metadata={"json": False})

    @functools.cached_property
    def arrays(self) -> Arrays:
        """What the .npz holds. If it was saved, it is read only now."""
        if self._arrays is not None:
            return self._arrays
        if _is_named(self.path, JSON):
            raise InputError("The results were saved as JSON. Read `answers`, or name an .npz.")
        return Arrays() if _is_named(self.path, VOLUMES) else _read(Path(str(self.path)))

    @functools.cached_property
    def answers(self) -> list[dict[str, Any]] | None:
        """What the JSON file holds. With no file, those of a model that decodes. Else None."""
        return read_answers(Path(str(self.path))) if _is_named(self.path, JSON) else self._answers


@takes(RunSpec)
def run(model: PathLike, data: Any, output: PathLike | None = None, **options: Any) -> RunResult:
    """Run an engine or an ONNX file on all of `data`.

    `output` names a .json or .jsonl file for one answer a sample; an .npz file, in which each
    output is joined along its batch axis; or for volumes a .nii or .nii.gz. Files are prepared as
    they were for the model's build, unless the options say otherwise. A bundle that generates
    writes JSON, or for one recording an .srt or a .vtt.
    """
    target, spec = Path(output) if output else None, RunSpec.of(options)
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(
            load(model, device=spec.device, plugins=spec.plugins, sizes=spec.sizes)
        )
        if isinstance(runner, TextGenerator):
            return _generate(runner, data, target, spec)
        data = with_its_decoder(runner, open_run_data(runner, data, spec), spec)
        answerer = Answerer(runner)
        if spec.draw and not answerer.decoded:
            raise InputError("--draw needs decoded answers. Build the model with --decode.")
        file = target or stack.enter_context(scratch_folder()) / "out.npz"
        with contextlib.ExitStack() as files:
            staging = files.enter_context(
                Staging([*runner._files, *data.files, *spec.files("read")])
            )
            writer = writer_for(file, staging, answerer, data.is_folder)
            files.callback(writer.close)
            drawings = None
            if (
                spec.draw and answerer.decoded
            ):  # It needs Pillow, which the install that only runs engines lacks.
                from trtsmith.tasks.results.drawn import Drawings

                drawings = Drawings(Path(spec.draw), data, staging, answerer.decoded)
                files.callback(drawings.close)
            held: list[dict[str, Any]] | None = [] if answerer.is_brief and not target else None
            wanted = answerer.decoded or writer.needs_answers or held is not None
            log.info("Running on %s", runner.device)
            start, waited = time.perf_counter(), Stopwatch()
            with (
                keeping_results(writer) if target else contextlib.nullcontext(),
                contextlib.closing(finished_calls(runner, data, spec)) as calls,
            ):
                timed = waited.of(calls)
                if not (first := next(timed, None)):
                    raise _no_data(data.skipped)
                for call in itertools.chain([first], timed):
                    answers = answerer(call) if wanted else []
                    if drawings:
                        drawings.add(call.batch.files[call.rows], answers)
                    writer.add(call, answers)
                    if held is not None:
                        held += answers
                if drawings:
                    drawings.finish()
            staging.protect(data.files)  # An iterable names its files only as it goes.
            written, outputs = writer.finish()
        seconds, reading = time.perf_counter() - start, data.reading_time.seconds
        stages = {
            "reading": reading,
            "the model": waited.seconds - reading,
            "writing": seconds - waited.seconds,
        }
        return RunResult(
            path=target,
            written=(*(written if target else ()), *([Path(spec.draw)] if spec.draw else ())),
            ran_on=runner.device,
            precision=runner.precision,
            narrow_share=runner.narrow_share,
            outputs=outputs,
            notes=(*data.notes, *answerer.notes),
            samples=writer.samples,
            seconds=seconds,
            limited_by=max(stages, key=stages.__getitem__),
            decoded_by=tuple(data.decoders),
            skipped=tuple(data.skipped),
            _arrays=None if target else _read(file),
            _answers=held,
        )


def _generate(runner: TextGenerator, data: Any, target: Path | None, spec: RunSpec) -> RunResult:
    own, items, held = runner._generation, as_items(data), None
    if target:
        require_format(target, bool(own.speech))
    if _is_named(target, SUBTITLES):
        spec, items = replace(spec, timestamps=True), list(itertools.islice(items, 2))
        if len(list(itertools.islice(items_in(items, own.reads, ()), 2))) > 1:
            raise InputError(f"'{target}' can hold one recording. Give just one, or name a .jsonl.")
    answers, start = Answers(runner._loop, spec), time.perf_counter()
    log.info("Running on %s", runner.device)
    with Staging(runner._files) as staging, contextlib.closing(answers.of(items)) as found:
        if target:
            save(found, target, staging.path(target))
        else:
            held = list(found)
        if not answers.count:
            raise _no_data(list(answers.skipped))
        staging.protect(answers.files)
    seconds, notes = time.perf_counter() - start, own.notes
    if answers.cut_short:
        notes += (f"{answers.cut_short} of the answers reached --max-tokens, and say so in JSON.",)
    return RunResult(
        path=target,
        written=(target,) if target else (),
        ran_on=runner.device,
        precision=runner.precision,
        narrow_share=runner._loop.step.narrow_share,
        outputs=(),
        notes=notes,
        samples=answers.count,
        seconds=seconds,
        limited_by="the model" if 2 * answers.model_seconds > seconds else "reading",
        decoded_by=(),
        skipped=tuple(answers.skipped),
        _arrays=Arrays(),
        _answers=held,
    )


def _no_data(skipped: list[str]) -> InputError:
    if skipped:
        return InputError(f"No file could be read: {some_names(skipped)}. The warnings say why.")
    return InputError("The data holds no batches. Give at least one.")


def _is_named(path: Path | None, suffixes: tuple[str, ...]) -> bool:
    return path is not None and path.name.lower().endswith(suffixes)


def _read(path: Path) -> Arrays:
    with np.load(path) as stored:
        return dict(stored)
