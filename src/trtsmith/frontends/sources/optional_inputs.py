"""The inputs that a PyTorch model gets unasked: a padding mask, and a key-value cache.

A call may leave each of them out, so a program that passes only what it asked for still works.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, bounds
from trtsmith.core.tensors import (
    MASK,
    PAST,
    PRESENT,
    Default,
    OptionalInput,
    TensorSpec,
    defaults_of,
    is_mask,
    quoted,
    with_defaults,
)
from trtsmith.errors import InputError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.groups import ModelOptions
from trtsmith.frontends.frameworks.adapter import Parameters
from trtsmith.frontends.frameworks.host import FrameworkError
from trtsmith.frontends.frameworks.opening import class_names
from trtsmith.frontends.sources.signature import Clues
from trtsmith.tasks.data.noise import Noise
from trtsmith.verification.compare import compare

Run = Callable[[Arrays], Arrays]
Inputs = tuple[TensorSpec, ...]

_USUAL_PAST = 256  # Tokens.
_ROUNDING = 1e-3


def split_example(example: Any) -> tuple[Any, bool]:
    """Take a Cache of transformers out of an example, and tell whether it held one.

    The mask then covers only the new tokens.
    """
    if not isinstance(example, Mapping | tuple | list):
        return example, False
    items = dict(example) if isinstance(example, Mapping) else dict(enumerate(example))
    caches = [key for key, value in items.items() if "transformers.Cache" in class_names(value)]
    if not caches:
        return example, False
    past, lead = items[caches[0]].get_seq_length(), next(iter(items.values()))
    lead = items.get("input_ids", lead)
    for key, value in items.items():
        if past and getattr(value, "shape", None) == (len(lead), past + lead.shape[1]):
            items[key] = value[:, past:]
    if isinstance(example, Mapping):
        return {key: value for key, value in items.items() if key not in caches}, True
    return tuple(None if key in caches else value for key, value in items.items()), True


def _small_call(inputs: Sequence[TensorSpec], shapes: Sequence[Profile]) -> Arrays:
    """Make inputs to try the model on: two rows of seven tokens, or the nearest in range."""
    stated = bounds(shapes)
    limits = {
        symbol: limit
        for spec in inputs
        for symbol, limit in zip(spec.shape, stated.get(spec.name, ()), strict=False)
    }

    def size(spec: TensorSpec, index: int) -> int:
        if isinstance(axis := spec.shape[index], int):
            return axis
        low, high = limits.get(axis, (0, 7))
        return max(low, min(high, 7 if index else 2))

    sizes = {s.name: tuple(size(s, index) for index in range(len(s.shape))) for s in inputs}
    call = Noise(inputs).draw(sizes)
    return {name: np.ones_like(a) if is_mask(name) else a for name, a in call.items()}


def with_mask(
    run: Run, model: Parameters, inputs: Inputs, spec: ModelOptions, clues: Clues
) -> Inputs:
    """Add the mask of the first input's tokens, which is found by trying each optional one.

    Nothing is added to a call that the user has shown whole, for it could not be verified there.
    """
    if unknown := [name for name in spec.leave_out if name not in model.optional_tensors]:
        raise InputError(
            f"--leave-out names {quoted(unknown)}, and the model's optional inputs are "
            f"{quoted(model.optional_tensors) or 'none'}. Check the name."
        )
    if both := [each.name for each in inputs if each.name in spec.leave_out]:
        raise InputError(f"{both[0]!r} is both asked for and left out. Drop one of the options.")
    if not inputs:
        return inputs
    lead, theirs = inputs[0], defaults_of(clues.peers)
    if theirs:
        tied = (replace(s, shape=lead.shape[:2]) if s.name in theirs else s for s in inputs)
        return with_defaults(tied, theirs)
    stored = isinstance(spec, ExportSpec) and (spec.calibration or spec.save_calibration)
    if spec.example_inputs is not None or clues.data or clues.peers or stored:
        return inputs
    is_sequence = len(lead.shape) == (3 if lead.dtype.startswith("float") else 2)
    if not is_sequence or any(is_mask(each.name) for each in inputs):
        return inputs
    names = [n for n in model.optional_tensors if is_mask(n) and n not in spec.leave_out]
    for name, dtype in itertools.product(names, ("int64", "bool")):
        if _hides_padding(run, _small_call(inputs, clues.shapes), lead.name, name, dtype):
            return *inputs, OptionalInput(name, dtype, lead.shape[:2], Default(lead.name))
    return inputs


def _hides_padding(run: Run, call: Arrays, lead: str, name: str, dtype: str) -> bool:
    """Tell whether ones change nothing, while a token under a zero reaches no other token."""
    ones = np.ones(call[lead].shape[:2], dtype)
    if (length := call[lead].shape[1]) < 2:
        return False
    hidden = (length - 1) // 2
    holed, other = ones.copy(), call[lead].copy()
    holed[:, hidden], other[:, hidden] = 0, 1 - other[:, hidden]
    try:
        plain, full = run(call), run(call | {name: ones})
        masked, changed = run(call | {name: holed}), run(call | {name: holed, lead: other})
    except FrameworkError:
        return False

    def seen(outputs: Arrays) -> Arrays:
        key, first = next(iter(outputs.items()))
        return {key: np.delete(first, hidden, 1) if first.shape[:2] == ones.shape else first}

    has_effect = any(not np.array_equal(masked[key], full[key]) for key in masked.keys() & full)
    return has_effect and _alike(plain, full) and _alike(seen(masked), seen(changed))


def _alike(ours: Arrays, theirs: Arrays) -> bool:
    return ours.keys() == theirs.keys() and all(
        compare(name, ours[name], theirs[name], _ROUNDING).passed for name in ours
    )


def _usual_room(model: Parameters, lead: TensorSpec, shapes: Sequence[Profile]) -> int:
    """Return the usual number of past tokens, or as many as the model has positions left for."""
    if model.most_tokens is None:
        return _USUAL_PAST
    sizes = [most for _, most in bounds(shapes).get(lead.name, ())] or lead.shape
    longest = sum(size for size in sizes[1:2] if isinstance(size, int))
    return min(_USUAL_PAST, model.most_tokens - longest)


def cache_inputs(
    run: Run, model: Parameters, inputs: Inputs, spec: ModelOptions, clues: Clues
) -> Inputs:
    """Describe the cache of a model that `run` calls with one, and prove that it is all its state.

    The last token must get the same result after the others as together with them.
    """
    lead, call = inputs[0], _small_call(inputs, clues.shapes)
    if (room := spec.past_tokens or _usual_room(model, lead, clues.shapes)) < 1:
        raise InputError(f"The range of {lead.name!r} takes up all {model.most_tokens} positions.")
    whole = run(call)
    names = {n: n.replace(PRESENT, PAST, 1) for n in whole if n.startswith(f"{PRESENT}.")}
    if not any(whole[name].ndim == 4 for name in names):
        raise InputError("It puts nothing in the cache.")
    tokens = [name for name, a in call.items() if a.shape[:2] == call[lead.name].shape[:2]]
    if call[lead.name].shape[1] > 1:
        before = run(call | {name: call[name][:, :-1] for name in tokens})
        past = {name: before[output] for output, name in names.items()}
        after = run(call | {name: call[name][:, -1:] for name in tokens} | past)
        first = next(iter(whole))
        if not _alike(after, after | {n: whole[n] for n in names} | {first: whole[first][:, -1:]}):
            raise InputError("Keys and values are not all that it remembers of past tokens.")

    def described(output: str, name: str) -> OptionalInput:
        array = whole[output]
        axes = ["past"] if array.ndim == 2 else [array.shape[1], "past", array.shape[3]]
        default = Default(lead.name, fed_by=output, room=room)
        return OptionalInput(name, array.dtype.name, (lead.shape[0], *axes), default)

    return tuple(described(output, name) for output, name in names.items())


def with_step_mask(inputs: Inputs) -> Inputs:
    """Let a call with a cache leave out even a mask that was asked for: new tokens are all real."""
    has_cache = any(default.fed_by for default in defaults_of(inputs).values())
    return with_defaults(inputs, {MASK: Default(inputs[0].name)}) if has_cache else inputs


def how_to_drop(inputs: Inputs) -> str:
    """Name the options that build without the inputs that were added, for an export that fails."""
    options = {
        "--past-tokens 0" if default.fed_by else f"--leave-out {name}": None
        for name, default in defaults_of(inputs).items()
    }
    return f" It may work with fewer inputs: {' '.join(options)}." if options else ""


def notes_on(model: Parameters, inputs: Inputs, renamed: Mapping[str, str]) -> Iterator[str]:
    """Say which inputs were added, and which of the model's optional tensors it does not get."""
    added, taken = defaults_of(inputs), {renamed.get(each.name, each.name) for each in inputs}
    left_out = [name for name in model.optional_tensors if name not in taken]
    for name in (name for name, default in added.items() if not default.fed_by):
        yield (
            f"The optional input {name!r} is included, so that padding is ignored. A call through "
            f"trtsmith may leave it out, and then gets ones. To drop it, add --leave-out {name}."
        )
    if any(default.fed_by for default in added.values()):
        yield (
            f"The key-value cache is the inputs '{PAST}.*' and the outputs '{PRESENT}.*'. Pass "
            "each output to the next call; the first call needs none. --past-tokens sets its "
            "size, and 0 drops it."
        )
    if left_out:
        yield (
            f"These optional inputs of the model were left out: {quoted(left_out)}. "
            "To add one, name it in --shape, the data or the example."
        )
    masks = [name for name in left_out if is_mask(name)]
    if masks and not any(is_mask(spec.name) for spec in inputs):
        yield f"Without {masks[0]!r}, any padding in the input counts as content."
