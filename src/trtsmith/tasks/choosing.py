"""Chooses how to decode a model, from the options, its metadata and the outputs of one call."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from trtsmith.core.arrays import Arrays, describe_arrays
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.processor import Processor
from trtsmith.formats.records import Steps
from trtsmith.tasks.contract import decoded_task, stated_task
from trtsmith.tasks.steps.metadata import CLASSES, Metadata


def with_decoding(
    steps: Steps,
    outputs: Arrays,
    batch: int,
    options: StepOptions,
    metadata: Metadata,
    processor: Processor | None,
) -> Steps:
    """Add the decoding, and a label for each class if there are any. The call had this batch."""
    if unknown := [name for name in options.decode_outputs if name not in outputs]:
        raise InputError(f"The model has no output {quoted(unknown)}. Use {quoted(outputs)}.")
    chosen = {name: outputs[name] for name in options.decode_outputs or outputs}
    if not (
        chosen := {name: a for name, a in chosen.items() if a.shape[:1] == (batch,) and a.size}
    ):
        raise InputError(
            f"--decode needs the batch on axis 0, and for a batch of {batch} the model gives "
            f"{describe_arrays(outputs)}. Move that axis in the model."
        )
    task = decoded_task(str(options.decode))
    if is_stated := processor and stated_task(processor) is task:
        metadata = {**metadata, CLASSES: str(len(processor.labels))}
    decoding = task.choose(chosen, steps, options, metadata)
    if processor and is_stated:
        decoding = task.as_stated(decoding, processor)
    if options.activation:
        decoding = replace(decoding, activation=options.activation)  # type: ignore[arg-type]
    labels = task.by_class(steps.labels, decoding) if steps.labels else ()
    if labels and decoding.classes not in (0, len(labels)):
        raise InputError(
            f"There are {len(labels)} labels, and the model has {decoding.classes} classes. "
            "Give --labels a file with one on each line."
        )
    if decoding.kind == "mask" and not steps.picture:
        return replace(steps, labelling=decoding, labels=labels)
    return replace(steps, decoding=decoding, labels=labels)


def only_output(
    outputs: Arrays, suits: Callable[[np.ndarray], bool], wanted: str
) -> tuple[str, np.ndarray]:
    found = [(name, array) for name, array in outputs.items() if suits(array)]
    if len(found) > 1:
        raise InputError(
            f"Several outputs may hold {wanted}: {quoted(dict(found))}. "
            "Choose one with --decode-output."
        )
    if not found:
        raise InputError(
            f"No output holds {wanted}: the model gives {describe_arrays(outputs)}. "
            "Choose another --decode, or leave it out."
        )
    return found[0]
