"""Drives the two parts of a model that generates, one batch at a time."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import ExecutionError
from trtsmith.formats.generation import FREE, NEXT, STATE, Generation
from trtsmith.runtime.runner import Runner

TOKENS, PLACE, LOGITS = (STATE + name for name in ("tokens", "place", "logits"))
_BROKEN = STATE + "broken"
_STEPS_AT_ONCE = 8  # The host waits, and looks for the end, only after so many.


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    random: np.random.Generator


@dataclass(frozen=True)
class Request:
    """One row of a batch."""

    inputs: Arrays  # Of the first part, with no batch axis.
    start: Sequence[int]  # The tokens that the decoder is given.
    most: int  # How many it may add.
    timed: bool = False
    sampling: Sampling | None = None
    forced: Sequence[int] = ()  # What it must add, whatever it would choose.


class Written(NamedTuple):
    start: list[int]  # With the language, where that was left to the model.
    tokens: list[int]  # Without the one that ends them.
    reached_limit: bool


@dataclass(frozen=True)
class TokenLoop:
    generation: Generation
    first: Runner
    step: Runner

    def write(
        self, requests: Sequence[Request], watch: Callable[[dict[str, Any]], None] | None = None
    ) -> list[Written]:
        """Generate until each row has ended. `watch` sees the step's inputs now and then."""
        inputs = self.begin(requests)
        last = max(self.begins_at(each) + each.most for each in requests)
        while True:
            if watch:
                watch(inputs)
            inputs = self.advance(inputs, min(_STEPS_AT_ONCE, last - int(inputs[PLACE][0])))
            if inputs[_BROKEN].any():
                raise ExecutionError(
                    "The model's scores hold NaN or infinity, so no token can be chosen. Build it "
                    "with --precision fp32, or with this input among its --data."
                )
            rows = inputs[TOKENS][:, : inputs[PLACE][0]].tolist()
            found = list(map(self._written, requests, rows))
            if all(found):
                return list(filter(None, found))

    def begins_at(self, request: Request) -> int:
        """Return the place of the first token that is generated. A prompt is padded on the left."""
        return self.generation.room_ahead if self.generation.start is None else len(request.start)

    def first_inputs(self, requests: Sequence[Request]) -> Arrays:
        rows = self._filled(requests)
        return {name: np.stack([row.inputs[name] for row in rows]) for name in rows[0].inputs}

    def begin(self, requests: Sequence[Request]) -> dict[str, Any]:
        """Run the first part, and return the inputs of the first step."""
        made = [each.name for each in self.first.outputs]
        known = self.first._call_keeping(self.first_inputs(requests), made)
        rows = list(map(self._row, self._filled(requests)))
        known |= {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        return {
            spec.name: known[spec.name]
            if spec.name in known
            else np.zeros(np.array(spec.shape), spec.dtype)
            for spec in self.step.inputs
        }

    def advance(
        self, inputs: dict[str, Any], steps: int, fetched: Collection[str] = ()
    ) -> dict[str, Any]:
        """Return the inputs after so many steps. Most of the state stays where it was computed."""
        feeds = {n: NEXT + n.removeprefix(STATE) for n in inputs if n.startswith(STATE)}
        kept = {feeds[name] for name in feeds.keys() - {TOKENS, PLACE, _BROKEN, *fetched}}
        outputs = self.step._call_repeatedly(inputs, feeds, steps, kept)
        return inputs | {name: outputs[output] for name, output in feeds.items()}

    def _filled(self, requests: Sequence[Request]) -> list[Request]:
        spare = Request(requests[0].inputs, requests[0].start, requests[0].most)
        return [*requests, *[spare] * (self.generation.batch - len(requests))]

    def _row(self, request: Request) -> Arrays:
        own, begin, sampling = self.generation, self.begins_at(request), request.sampling
        tokens, ahead = np.full(own.places, FREE), begin - len(request.start)
        tokens[:begin] = [*[own.pad] * ahead, *request.start]
        has_forced_first = own.forced_first is not None and len(request.start) == 1
        if has_forced_first:
            tokens[begin] = own.forced_first
        if own.forced_last is not None:
            tokens[begin + request.most - 1] = own.forced_last
        tokens[begin : begin + len(request.forced)] = request.forced
        draws = np.zeros(own.places, np.float32)
        if sampling:
            draws[begin:] = sampling.random.random(own.places - begin, np.float32)
        shortest = begin + own.min_new_tokens if own.min_new_tokens else ahead + own.min_length
        return {
            TOKENS: tokens.astype(np.int64),
            PLACE: np.array(own.room_ahead if own.start is None else 0, np.int64),
            "given.begin": np.array(begin + has_forced_first, np.int64),
            "given.earliest_end": np.array(shortest, np.int64),
            "given.timed": np.array(request.timed, np.int64),
            "given.sampling": np.array(sampling[:3] if sampling else (0, 1, 1), np.float32),
            "given.draws": draws,
        }

    def _written(self, request: Request, row: list[int]) -> Written | None:
        """Return None for a row that goes on."""
        own, begin = self.generation, self.begins_at(request)
        tokens = row[begin : begin + request.most]
        end = next((index for index, each in enumerate(tokens) if each in own.ends), None)
        if end is None and len(tokens) < request.most:
            return None
        was_ended = own.forced_last is not None and end == request.most - 1
        start = row[begin - len(request.start) : begin]
        return Written(start, tokens[:end], end is None or was_ended)
