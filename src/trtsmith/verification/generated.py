"""The verdict on a bundle that generates: on whole sequences, where each part had its own."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from trtsmith.core.progress import advance
from trtsmith.formats.generation import LANGUAGE, Generation
from trtsmith.runtime.token_loop import LOGITS, Request, TokenLoop, Written, place_in
from trtsmith.verification.compare import Difference, compare
from trtsmith.verification.counting import Count, lower_bound
from trtsmith.verification.results import CaseResult, ChangedSample, Verification

log = logging.getLogger(__name__)


class Expected(NamedTuple):
    """What the source's `generate` wrote."""

    start: list[int]
    tokens: list[int]  # With the one that ends them, if any does.
    text: str


class Source(Protocol):
    def expected(self, item: Any, timed: bool) -> Expected: ...

    def logits(self, item: Any, tokens: Sequence[int]) -> np.ndarray: ...


class Trial(NamedTuple):
    label: str
    item: Any  # The source prepares it by itself.
    request: Request  # What the bundle makes of it.
    is_real: bool


class _Followed(NamedTuple):
    """A row under the source's tokens."""

    expected: Expected
    logits: np.ndarray  # The source's, after each of its tokens.
    errors: dict[int, Difference]  # Of the bundle's, by the same index.


def judge(
    loop: TokenLoop,
    source: Source,
    trials: Sequence[Trial],
    decode: Callable[[Sequence[int]], str],
    tolerance: float,
) -> Verification:
    """Compare each step's logits up to the cache's last place, and then the free-running text."""
    own, cases, changed, notes = loop.generation, [], dict[str, ChangedSample](), []
    shapes = {s.name: (own.batch, *np.array(s.shape[1:]).tolist()) for s in loop.first.inputs}
    for start in range(0, len(trials), own.batch):
        advance(log, start, len(trials))
        batch = trials[start : start + own.batch]
        written = loop.write([each.request for each in batch])
        for trial, row, ours in zip(
            batch, _follow(loop, source, batch, tolerance), written, strict=True
        ):
            worst = max(row.errors, key=lambda index: row.errors[index].excess)
            logits, (fault, tie) = row.errors[worst], _parting(own, trial, row, ours, decode)
            if logits.fault:
                logits = replace(
                    logits, fault=f"after token {worst} of {trial.label}, {logits.fault}"
                )
            logits = replace(logits, name="logits", tolerance=tolerance)
            text = _text_result(fault and f"for {trial.label}, {fault}")
            cases.append(CaseResult(trial.label, shapes, own.batch, (logits, text)))
            if trial.is_real and (fault or tie):
                changed[trial.label] = ChangedSample(trial.label, "text", logits.error)
            notes += [f"For {trial.label}, {tie}."] if tie else []
    real = len({each.label for each in trials if each.is_real})
    kept = real - len(changed)
    return Verification(
        passed=all(case.passed for case in cases),
        engine_executed=loop.step.is_engine,
        ran_on=loop.step.device,
        tolerance=tolerance,
        error=max(case.outputs[0].error for case in cases),
        real_samples=real,
        data=f"{len(trials)} sequences, each to the last of the cache's {own.places} places",
        batch_sizes=(own.batch,),
        cases=tuple(cases),
        notes=tuple(notes),
        agreements={},
        example={},
        counts={"text": Count("text", real, kept, lower_bound(kept, real))} if real else {},
        changed=tuple(changed.values()),
    )


def _text_result(fault: str | None) -> Difference:
    figures: Any = {"error": 0.0, "max_absolute": 0.0, "max_relative": 0.0, "cosine": 1.0}
    rule = "tokens, which may part only at a tie"
    return Difference(
        "text", not fault, fault=fault, rule=rule, excess=2.0 * bool(fault), **figures
    )


def _follow(
    loop: TokenLoop, source: Source, batch: Sequence[Trial], tolerance: float
) -> list[_Followed]:
    """Force the source's tokens on the bundle. Where they end early, they are repeated."""
    own, rows, requests = loop.generation, [], []
    for trial in batch:
        expected = source.expected(trial.item, trial.request.timed)
        known = len(expected.start) == len(trial.request.start)
        request = replace(trial.request, start=expected.start) if known else trial.request
        room = own.places - loop.begins_at(request)
        forced = list(itertools.islice(itertools.cycle(expected.tokens), room))
        requests.append(replace(request, forced=forced))
        rows.append(_Followed(expected, source.logits(trial.item, [*request.start, *forced]), {}))
    for place, logits in _each_step(loop, requests):
        for row, request, found in zip(rows, requests, logits, strict=False):
            index = place - 1 - loop.begins_at(request) + len(request.start)
            row.errors[index] = compare_logits(
                found, row.logits[index], own.repetition_penalty, tolerance
            )
    return rows


def compare_logits(
    found: np.ndarray, expected: np.ndarray, penalty: float, tolerance: float
) -> Difference:
    """Compare without the offset that all tokens share, which would hide an error or fake one.

    Only a repetition penalty makes a shift of that offset matter, and so much of it is kept.
    """
    both = np.isfinite(found) & np.isfinite(expected)
    if both.any():
        offset, shift = np.median(expected[both]), np.median(found[both] - expected[both])
        found, expected = found - offset - shift * max(1 - abs(penalty - 1), 0), expected - offset
    return compare("logits", found, expected, tolerance)


def _each_step(loop: TokenLoop, requests: Sequence[Request]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each place with the logits that choose its token."""
    inputs = loop.begin(requests)
    while True:
        if place := place_in(inputs):
            yield place, loop.logits_in(inputs)
        if place == loop.generation.places:
            return
        inputs = loop.advance(inputs, 1, [LOGITS])


def _parting(
    own: Generation,
    trial: Trial,
    row: _Followed,
    written: Written,
    decode: Callable[[Sequence[int]], str],
) -> tuple[str | None, str | None]:
    """Return what is wrong with the free-running text, or else the tie at which it parts."""
    expected, start = row.expected, trial.request.start
    alike = (a in (b, LANGUAGE) for a, b in zip(start, expected.start, strict=True))
    if len(start) != len(expected.start) or not all(alike):
        return "the decoder starts with other tokens than in `generate`", None
    theirs = [*expected.start, *expected.tokens]
    ours = [*written.start, *written.tokens]
    # Ours may have ended with any of the tokens that end a text.
    ends = own.ends if len(written.tokens) < trial.request.most else ()
    for index, token in enumerate(theirs):
        if token in (chosen := ours[index : index + 1] or ends):
            continue
        gap = min(_gap(own, trial, row.logits[index - 1], theirs[:index], token, c) for c in chosen)
        words = f"token {index} is another than in `generate`, where the scores are {gap:.1e} apart"
        if gap <= 2 * row.errors[index - 1].max_absolute:
            return None, f"{words}: a tie"
        return f"{words}, which is no tie", None
    if (text := decode(written.tokens)) != expected.text:
        return f"the tokens read {text!r}, and in the library {expected.text!r}", None
    return None, None


def _gap(
    own: Generation, trial: Trial, logits: np.ndarray, before: list[int], theirs: int, ours: int
) -> float:
    """Return how far apart the source's scores are that decide between two tokens."""

    def score(token: int) -> float:
        value = float(logits[token])
        if token not in before or (len(before) < len(trial.request.start)):
            return value
        return value * own.repetition_penalty if value < 0 else value / own.repetition_penalty

    word, stamp = sorted((theirs, ours))
    if own.speech and trial.request.timed and word <= own.speech.no_timestamps < stamp:
        # A word competes with all later timestamps together. The last may be due once more.
        last = max(own.speech.no_timestamps, *before)
        earliest = last + (before[-1] != last or last == own.speech.no_timestamps)
        return abs(float(np.logaddexp.reduce(logits[earliest:])) - score(word))
    return abs(score(theirs) - score(ours))
