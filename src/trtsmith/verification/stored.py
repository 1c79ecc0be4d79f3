"""Writes and reads `X.engine.samples`: a few cases of a reference, which need no source."""

import itertools
import json
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from trtsmith.core.arrays import Arrays, load_dtype
from trtsmith.core.files import writing
from trtsmith.core.shapes import Profile
from trtsmith.errors import TrtsmithError
from trtsmith.formats import versioned
from trtsmith.formats.migrations import current_samples
from trtsmith.formats.records import Decoding
from trtsmith.verification.cases import EXTRAS, Call, Case
from trtsmith.verification.decoded import DecodedJudge
from trtsmith.verification.judge import Judge
from trtsmith.verification.output_facts import OutputFacts
from trtsmith.verification.reference import Reference
from trtsmith.verification.ties import Choice, Ties

FORMAT_VERSION = 1
USUAL_BYTES, MOST_BYTES = 16 << 20, 64 << 20  # The second holds only a smallest call.
_MOST_UNPACKED = 4 * MOST_BYTES
_MOST_CASES, _DISTINCT = 8, 2
_FIRST = ("min", "opt", "max")
_CONTENTS = "samples.json"


@dataclass(frozen=True)
class _Array:
    member: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Call:
    inputs: dict[str, _Array]
    outputs: dict[str, _Array]
    scores: dict[str, _Array]


@dataclass(frozen=True)
class _Contents:
    format_version: int
    calls: list[_Call]
    cases: list[tuple[str, list[int]]]  # Each one's label, and the calls that are joined in it.
    facts: dict[str, OutputFacts]
    choices: Sequence[Choice]
    random: Sequence[str]
    selected: Sequence[str]
    random_sizes: Sequence[str]
    rounding_noise: dict[str, float]
    ran_on: str
    real: bool
    spans_range: bool
    decoding: Decoding | None = None
    tolerance: float | None = None
    excused: Sequence[str] = ()  # If any, the only outputs that have that tolerance.
    whole: bool = False  # Whether they are all that the build checked, and judge as it did.
    before: Sequence[list[int]] = ()  # For each case, the calls that lead to it.
    feeds: dict[str, str] = field(default_factory=dict)  # By input, the output that it then takes.


class StoredSamples(NamedTuple):
    reference: Reference
    tolerance: float | None = None  # For noise that rounds worse than the data did.
    excused: Sequence[str] = ()  # Or only for these outputs of the data, which their task judged.


def few_cases(reference: Reference) -> list[Case]:
    """Choose the range's ends and then other shapes, and the longest sequence, as far as they fit.

    A large batch repeats two samples, and so costs no more than those.
    """
    cases = [
        replace(case, parts=_repeating(case.parts))
        for case in _in_order(reference)
        if case.label not in EXTRAS and not case.feeds
    ]
    chosen: list[Case] = []
    for case in cases:
        room = USUAL_BYTES if chosen else MOST_BYTES
        if len(chosen) < _MOST_CASES and _bytes([*chosen, case], reference.outputs.ties) <= room:
            chosen.append(case)
    later = sorted((c for c in reference.cases if c.before), key=lambda c: -len(c.before))
    fitting = (c for c in later if _bytes([*chosen, c], reference.outputs.ties) <= USUAL_BYTES)
    return [*chosen, *itertools.islice(fitting, 1)]


def _in_order(reference: Reference) -> list[Case]:
    return sorted(reference.cases, key=lambda case: (case.label not in _FIRST, case.size))


def _repeating(parts: Sequence[Call]) -> list[Call]:
    return list(itertools.islice(itertools.cycle(parts[:_DISTINCT]), len(parts)))


def _calls(cases: Sequence[Case]) -> list[Call]:
    return list(dict.fromkeys(part for case in cases for part in (*case.before, *case.parts)))


def _sides(call: Call, ties: Ties | None) -> Iterator[Arrays]:
    yield from (call.inputs, call.outputs)
    try:
        yield ties.scores(call) if ties else {}
    except TrtsmithError:
        yield {}


def _bytes(cases: Sequence[Case], ties: Ties | None) -> int:
    plain = sum(a.nbytes for c in _calls(cases) for s in _sides(c, None) for a in s.values())
    if not ties or plain > MOST_BYTES:
        return plain
    return sum(a.nbytes for c in _calls(cases) for s in _sides(c, ties) for a in s.values())


def write_samples(samples: StoredSamples, cases: Sequence[Case], path: Path) -> None:
    reference = samples.reference
    judge, calls, numbers = reference.outputs, _calls(cases), itertools.count()
    ends = [{c.label for c in some} & {*_FIRST} for some in (cases, reference.cases)]
    with writing(path), zipfile.ZipFile(path, "w") as archive:

        def stored(array: np.ndarray) -> _Array:
            member = zipfile.ZipInfo(f"{next(numbers)}.bin")
            archive.writestr(member, array.tobytes())
            return _Array(member.filename, array.dtype.name, array.shape)

        contents = _Contents(
            FORMAT_VERSION,
            [
                _Call(*({n: stored(a) for n, a in side.items()} for side in _sides(c, judge.ties)))
                for c in calls
            ],
            [(case.label, [calls.index(part) for part in case.parts]) for case in cases],
            dict(judge.facts),
            judge.ties.choices if judge.ties else (),
            judge.random,
            judge.selected,
            judge.random_sizes,
            dict(judge.rounding_noise),
            reference.ran_on,
            bool(reference.real_samples),
            reference.spans_range and ends[0] == ends[1],
            judge.decoding if isinstance(judge, DecodedJudge) else None,
            samples.tolerance,
            samples.excused,
            not (reference.partial or judge.agreements or any(map(judge.judges_rows, judge.facts)))
            and [list(c.parts) for c in cases] == [list(c.parts) for c in _in_order(reference)],
            [[calls.index(call) for call in case.before] for case in cases],
            {name: output for case in cases for name, output in case.feeds.items()},
        )
        document = msgspec.to_builtins(contents, enc_hook=lambda value: value.tolist())
        archive.writestr(zipfile.ZipInfo(_CONTENTS), json.dumps(document))


def read_samples(path: Path, profiles: Sequence[Profile]) -> StoredSamples:
    with versioned.reading(f"'{path}'", "Copy it again."), zipfile.ZipFile(path) as archive:
        versioned.require_at_most(archive, _MOST_UNPACKED)
        document = current_samples(versioned.parse(archive.read(_CONTENTS), FORMAT_VERSION))
        contents = msgspec.convert(document, _Contents, dec_hook=lambda _, v: np.array(v))
        reference = _reference(contents, archive, profiles)
        return StoredSamples(reference, contents.tolerance, contents.excused)


def _reference(stored: _Contents, archive: zipfile.ZipFile, ranges: Sequence[Profile]) -> Reference:
    def arrays(side: dict[str, _Array]) -> Arrays:
        for each in side.values():
            load_dtype(each.dtype)
        return {
            name: np.frombuffer(archive.read(each.member), each.dtype).reshape(each.shape)
            for name, each in side.items()
        }

    def case(number: int, label: str, parts: list[int]) -> Case:
        before = [calls[index] for index in stored.before[number]] if stored.before else []
        feeds = stored.feeds if before else {}
        return Case(label, [calls[index] for index in parts], before=before, feeds=feeds)

    scores = {Call(arrays(c.inputs), arrays(c.outputs)): arrays(c.scores) for c in stored.calls}
    calls = list(scores)
    proven = stored.choices and all(scores.values())
    judge = Judge(
        calls,
        stored.facts,
        Ties(stored.choices, scores.__getitem__) if proven else None,
        stored.random,
        selected=stored.selected,
        random_sizes=stored.random_sizes,
        rounding_noise=stored.rounding_noise,
    )
    if stored.decoding:
        judge = DecodedJudge(calls, stored.facts, decoding=stored.decoding)
    count = len(judge.samples)
    kind = "real samples" if stored.real else "samples of seeded noise"
    return Reference(
        tuple(case(number, *each) for number, each in enumerate(stored.cases)),
        judge,
        ranges,
        stored.ran_on,
        f"{count} {kind} that the build stored, with the answers of {stored.ran_on}",
        count if stored.real else 0,
        spans_range=stored.spans_range,
        partial=not (stored.whole and stored.spans_range),
    )
