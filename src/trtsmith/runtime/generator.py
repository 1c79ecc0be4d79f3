"""A bundle that generates text."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.errors import InputError
from trtsmith.formats.bundle import INDEX, Index
from trtsmith.formats.generation import FILE, read_generation
from trtsmith.formats.processor import TRANSCRIPT, Processor
from trtsmith.runtime.runner import Runner
from trtsmith.runtime.token_loop import Request, TokenLoop

log = logging.getLogger(__name__)


class TextGenerator(Runner):
    """It answers items through `predict`, and takes no arrays."""

    parts: Mapping[str, Runner]

    def __init__(self, folder: Path, index: Index, load: Callable[[Path], Runner]) -> None:
        self._generation = own = read_generation(folder)
        files = index.models_in(folder)
        if lacking := [name for name in own.parts if name not in files]:
            raise InputError(f"'{folder}' lacks its {lacking[0]}. Build it again.")
        with contextlib.ExitStack() as stack:
            self.parts = {name: stack.enter_context(load(file)) for name, file in files.items()}
            first, draw, step = (self.parts[name] for name in own.parts)
            self._loop, self.is_engine = TokenLoop(own, first, draw, step), step.is_engine
            if self.is_engine:
                self._warm_up()
            self._opened = stack.pop_all()
        self.inputs, self.outputs, self.profiles = first.inputs, (), first.profiles
        self.precision = ", ".join(dict.fromkeys((first.precision, step.precision)))
        self.device = "; ".join(dict.fromkeys((first.device, step.device)))
        self._files = [folder / INDEX, folder / FILE, *first._files, *draw._files, *step._files]
        for note in own.notes:
            log.warning("%s", note)

    def _warm_up(self) -> None:
        """Each part has one shape. Its first run compiles, and the next ones are captured."""
        loop = self._loop
        ones = {s.name: np.ones(np.array(s.shape[1:]), s.dtype) for s in loop.first.inputs}
        for _ in range(2):
            loop.advance(loop.begin([Request(ones, [self._generation.pad], 1)]), 2, draws=True)

    @property
    def _processor(self) -> Processor:
        """It only tells what kind of item the model takes."""
        own = self._generation
        if own.speech:
            return Processor(task=TRANSCRIPT, extractor={"sampling_rate": own.speech.rate})
        return Processor(tokenizer=own.tokenizer if own.reads == "text" else None)

    def __call__(self, inputs: Any) -> dict[str, Any]:
        raise InputError(
            "This bundle generates text, and takes no arrays. Use `predict`, or one of its `parts`."
        )

    def close(self) -> None:
        self._opened.close()
