"""Decodes the source's recorded answers, as the graph's last step is to."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import InputError
from trtsmith.formats.options.criteria import Criteria
from trtsmith.formats.records import Steps
from trtsmith.tasks.contract import decoded_task, placement_in
from trtsmith.tasks.scores import EVIDENCE
from trtsmith.verification.cases import Call
from trtsmith.verification.decoded import DecodedJudge
from trtsmith.verification.kinds import VALUES
from trtsmith.verification.output_facts import OutputFacts
from trtsmith.verification.recorder import Recording
from trtsmith.verification.scales import Scales


def decoded(
    recording: Recording, steps: Steps, criteria: Criteria
) -> tuple[Recording, DecodedJudge]:
    assert steps.decoding is not None
    own = dict.fromkeys(part for case in recording.cases for part in case.parts)
    calls = {c: replace(c, outputs=decoded_outputs(c.inputs, c.outputs, steps)) for c in own}
    cases = tuple(replace(c, parts=[calls[part] for part in c.parts]) for c in recording.cases)
    names = [name for name in cases[0].parts[0].outputs if not name.startswith(EVIDENCE)]
    facts = dict.fromkeys(names, OutputFacts(VALUES, 0, Scales(1.0), None))
    judge = DecodedJudge(list(calls.values()), facts, criteria=criteria, decoding=steps.decoding)
    return replace(recording, cases=cases, axes=dict.fromkeys(names, 0)), judge


def decoded_outputs(inputs: Arrays, outputs: Arrays, steps: Steps) -> Arrays:
    assert steps.decoding is not None
    if lacking := [name for name in steps.decoding.outputs if name not in outputs]:
        raise InputError(f"The source has no output {lacking[0]!r} to decode. Check the source.")
    own, placement = [outputs[name] for name in steps.decoding.outputs], placement_in(inputs, steps)
    if any(np.isnan(array).any() for array in own):
        raise InputError(
            "The source itself gives NaN, so nothing can be decoded. Check --mean and --std, or "
            "give suitable samples with --data."
        )
    return decoded_task(steps.decoding.kind).reference(own, steps.decoding, placement)


def silence_in(calls: Sequence[Call], steps: Steps) -> str | None:
    """Describe answers that any broken network would give too."""
    if not (nothing := decoded_task(str(steps.decode)).silence([call.outputs for call in calls])):
        return None
    return (
        f"The source {nothing} these samples, so nothing can be verified. "
        "Give --data with samples that show more."
    )
