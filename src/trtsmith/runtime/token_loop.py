"""Drives the parts of a model that generates, one batch at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import ExecutionError
from trtsmith.formats.generation import FREE, NEXT, STATE, Generation
from trtsmith.runtime.deferred import Card, Deferred
from trtsmith.runtime.resident import joined
from trtsmith.runtime.runner import Repetition, Runner

TOKENS, PLACE, LOGITS = (STATE + name for name in ("tokens", "place", "logits"))
_BROKEN = STATE + "broken"
_WATCHED = TOKENS, PLACE, _BROKEN
_STEPS_A_LOOK = 4  # The host looks for the end only after so many.


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    random: np.random.Generator


@dataclass(frozen=True)
class Request:
    """One row of a batch."""

    inputs: Mapping[str, Any]  # Of the first part, with no batch axis unless `Deferred`.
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
    draw: Runner
    step: Runner

    def write(self, requests: Sequence[Request]) -> list[Written]:
        """Generate until each row has ended."""
        inputs, found = self.begin(requests), list[Written | None]([None] * len(requests))

        def has_ended(state: Arrays) -> bool:
            if state[_BROKEN][: len(requests)].any():
                raise ExecutionError(
                    "The model's scores hold NaN or infinity, so no token can be chosen. Build it "
                    "with --precision fp32, or with this input among its --data."
                )
            rows = state[TOKENS][:, : place_in(state)]
            for index, request in enumerate(requests):
                found[index] = found[index] or self._written(request, rows[index])
            return all(found)

        steps = max(self.begins_at(each) + each.most for each in requests) - place_in(inputs)
        ahead = [self.draw] if any(each.sampling for each in requests) else []
        how = Repetition(self._feeds, steps, _WATCHED, ahead, has_ended, _STEPS_A_LOOK)
        self.step._call_repeatedly(inputs, how)
        assert all(found)
        return list(filter(None, found))

    def begins_at(self, request: Request) -> int:
        """Return the place of the first token that is generated. A prompt is padded on the left."""
        return self.generation.room_ahead if self.generation.start is None else len(request.start)

    def first_inputs(self, requests: Sequence[Request]) -> Iterator[Arrays]:
        """Make those of each call of the first part, as it is due."""
        size = self.generation.first_batch
        calls = (_filled(requests[at : at + size], size) for at in range(0, len(requests), size))
        return (_stacked([row.inputs for row in rows]) for rows in calls)

    def begin(self, requests: Sequence[Request]) -> dict[str, Any]:
        """Run the first part, and return what the first step is given. All else starts as zeros."""
        names, batch = [each.name for each in self.first.outputs], self.generation.batch
        made = self.first._calls_keeping(self.first_inputs(requests), names, self.step)
        known = {name: joined([each[name] for each in made], batch) for name in names}
        return known | self.controls(requests)

    def controls(self, requests: Sequence[Request]) -> Arrays:
        """Make the inputs of the first step that the first part does not give."""
        return _stacked(list(map(self._row, _filled(requests, self.generation.batch))))

    def advance(
        self, inputs: dict[str, Any], steps: int, fetched: Collection[str] = (), draws: bool = False
    ) -> dict[str, Any]:
        """Return the inputs after so many steps. Most stay where they were computed."""
        how = Repetition(self._feeds, steps, (*_WATCHED, *fetched), [self.draw] * draws)
        return inputs | self.step._call_repeatedly(inputs, how)

    def logits_in(self, state: Mapping[str, Any]) -> np.ndarray:
        return np.asarray(state[LOGITS])[:, : self.generation.words]

    @property
    def card(self) -> Card | None:
        """The GPU that can prepare the first part's inputs."""
        return self.first._card

    @property
    def _feeds(self) -> dict[str, str]:
        names = (spec.name for spec in self.step.inputs if spec.name.startswith(STATE))
        return {name: NEXT + name.removeprefix(STATE) for name in names}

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
            PLACE: np.array([own.room_ahead if own.start is None else 0], np.int64),
            "given.begin": np.array([begin + has_forced_first], np.int64),
            "given.earliest_end": np.array([shortest], np.int64),
            "given.timed": np.array([request.timed], np.int64),
            "given.drawn": np.array([FREE], np.int64),
            "given.sampling": np.array(sampling[:3] if sampling else (0, 1, 1), np.float32),
            "given.draws": draws,
        }

    def _written(self, request: Request, row: np.ndarray) -> Written | None:
        """Return None for a row that goes on."""
        own, begin = self.generation, self.begins_at(request)
        tokens = row[begin : begin + request.most].tolist()
        end = min((tokens.index(each) for each in own.ends if each in tokens), default=None)
        if end is None and len(tokens) < request.most:
            return None
        was_ended = own.forced_last is not None and end == request.most - 1
        start = row[begin - len(request.start) : begin].tolist()
        return Written(start, tokens[:end], end is None or was_ended)


def place_in(state: Arrays) -> int:
    """Return that of the next token, which all rows share."""
    return int(state[PLACE][0, 0])


def _filled(requests: Sequence[Request], rows: int) -> list[Request]:
    spare = Request(requests[0].inputs, requests[0].start, requests[0].most)
    return [*requests, *[spare] * (rows - len(requests))]


def _stacked(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    if len(rows) == 1:
        return {
            n: a if isinstance(a, Deferred) else np.asarray(a)[None] for n, a in rows[0].items()
        }
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
