"""A framework model's inputs, pieced together from what it declares and what the user gave."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trtsmith.core.arrays import is_float
from trtsmith.core.shapes import Profile, Range, bounds, fixed_axes
from trtsmith.core.tensors import Shape, TensorSpec, is_ids, quoted
from trtsmith.errors import InputError
from trtsmith.frontends.frameworks.adapter import Declared, Parameters
from trtsmith.frontends.sources.pixel_inputs import channels_first
from trtsmith.frontends.sources.shape_hints import shape_options


@dataclass(frozen=True)
class Clues:
    """The user's options, which may say more about the inputs than the model does."""

    shapes: Sequence[Profile] = ()
    batched: bool = False  # Whether --batch was given.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    data: Sequence[TensorSpec] = ()  # The arrays of the first batch. A bare one has no name.
    peers: Sequence[TensorSpec] = ()  # The inputs of a model that this one is compared with.
    peer_outputs: Sequence[str] = ()
    pixels: Collection[str] = ()  # The inputs that all of the above describe as UINT8 NHWC.
    peer_ranges: Sequence[Profile] = ()

    def without(self, prefix: str, model: Parameters) -> "Clues":
        """Leave out what is said of the inputs that begin so, and are none of the parameters."""
        named = [*bounds(self.shapes), *(spec.name for spec in (*self.data, *self.peers))]
        own = {each.name for each in model.inputs}
        if not (added := {name for name in named if name.startswith(prefix)} - own):
            return self
        return replace(
            self,
            shapes=[{n: axes for n, axes in p.items() if n not in added} for p in self.shapes],
            data=[spec for spec in self.data if spec.name not in added],
            peers=[spec for spec in self.peers if spec.name not in added],
        )


@dataclass(frozen=True)
class _Evidence:
    name: str
    dtype: str
    axes: tuple[int | None, ...] | None  # From the model or the user's ranges.
    seen: Shape | None  # In an example or the data.
    stated: bool


def under_peer_names(model: Parameters, clues: Clues) -> tuple[Parameters, dict[str, str]]:
    """Match by position the inputs that another's export has named freely.

    Also returns the model's own name for each that was renamed.
    """
    theirs, own = [peer.name for peer in clues.peers], [each.name for each in model.inputs]
    if not set(own).isdisjoint(theirs) or not 0 < len(theirs) <= len(own):
        return model, {}
    renamed = [replace(d, name=n) for d, n in zip(model.inputs, theirs, strict=False)]
    inputs = (*renamed, *model.inputs[len(theirs) :])
    return replace(model, inputs=inputs), dict(zip(theirs, own, strict=False))


def infer_inputs(model: Parameters, clues: Clues) -> tuple[TensorSpec, ...]:
    stated = fixed_axes(clues.shapes)
    declared = _chosen(model, clues, [*stated, *clues.dtypes, *(p.name for p in clues.peers)])
    data = {spec.name or declared[0].name: spec for spec in clues.data}
    samples = {data[d.name].shape[:1] for d in declared if d.name in data} - {()}
    evidence = []
    for each in declared:
        name, pixels = each.name, each.name in clues.pixels
        peer = next((spec for spec in clues.peers if spec.name == name), None)
        axes = stated.get(name)
        if axes is None and peer:
            axes = tuple(size if isinstance(size, int) else None for size in peer.shape)
        seen = _shape_in(data.get(name), one_sample=len(samples) == 1)
        if pixels:
            axes, seen = axes and channels_first(axes), seen and channels_first(seen)
        guess = next((spec.dtype for spec in (peer, data.get(name)) if spec and not pixels), None)
        evidence.append(
            _Evidence(
                name,
                _dtype(each, clues.dtypes.get(name), guess),
                axes if each.shape is None else each.shape,
                seen if each.usual is None else each.usual,
                name in stated,
            )
        )
    if unknown := [each.name for each in evidence if each.axes is None and each.seen is None]:
        if strays := [name for name in data if name not in {each.name for each in declared}]:
            raise InputError(
                f"The data has {quoted(strays)}, but no {quoted(unknown)}, which the model takes. "
                "Give each array the name of its input."
            )
        raise InputError(
            f"The shape of input {quoted(unknown)} is not known. Add "
            f"{shape_options(unknown, model, clues.shapes)} with your own sizes, or --data."
        )
    return tuple(_spec(each, evidence, clues.batched) for each in evidence)


def tied(inputs: Sequence[TensorSpec], usual: Profile) -> tuple[TensorSpec, ...]:
    """Give one name to the dynamic axes that have the same place and the same usual range."""
    names: dict[tuple[int, Range], int | str | None] = {}

    def shape(spec: TensorSpec) -> Iterator[int | str | None]:
        axes = usual.get(spec.name, ())
        for index, size in enumerate(spec.shape):
            free = len(axes) == len(spec.shape) and axes[index].min != axes[index].max
            is_tied = free and not isinstance(size, int)
            yield names.setdefault((index, axes[index]), size) if is_tied else size

    return tuple(replace(spec, shape=tuple(shape(spec))) for spec in inputs)


def _chosen(model: Parameters, clues: Clues, named: list[str]) -> list[Declared]:
    """Pick the parameters that are required, or that the user's options name."""
    own = [each.name for each in model.inputs]
    unknown = [name for name in dict.fromkeys(named) if name not in own]
    if unknown and not model.takes_any_name:
        raise InputError(f"The model has no input {quoted(unknown)}. Use {quoted(own)}.")
    in_data = [spec.name for spec in clues.data]
    chosen = [d for d in model.inputs if d.required or d.name in named or d.name in in_data]
    chosen += map(Declared, unknown)
    if not chosen and in_data:
        bare = model.inputs[0] if own else Declared("input")
        chosen = [Declared(name) if name else bare for name in in_data]
    if not chosen:
        raise InputError(
            f"Nothing says which of the model's parameters ({', '.join(own) or 'any'}) are inputs. "
            f"Add {shape_options(own[:1] or ['input'], model, ())} with your own sizes, or --data."
        )
    return chosen


def _shape_in(array: TensorSpec | None, one_sample: bool) -> Shape | None:
    if array is None or None in array.shape:
        return None
    return tuple(
        1 if one_sample and not axis else int(n or 0) for axis, n in enumerate(array.shape)
    )


def _dtype(declared: Declared, named: str | None, guess: str | None) -> str:
    """Choose the type. Floats are FP32 unless the model binds another."""
    if named is not None:
        try:
            dtype = np.dtype(named)
        except (TypeError, SyntaxError, ValueError):
            dtype = np.dtype(object)
        if dtype.kind not in "biuf":
            raise InputError(
                f"{named!r} is not a type. Write float32, int64, int32, uint8 or bool."
            )
        if declared.shape is not None and declared.dtype != dtype.name:
            raise InputError(
                f"The model fixes {declared.name!r} as {declared.dtype}. Drop --dtype."
            )
        return dtype.name
    found = declared.dtype or guess or ("int64" if is_ids(declared.name) else "float32")
    if found.startswith(("str", "object")):
        raise InputError(
            f"Input {declared.name!r} holds text, and TensorRT binds only numbers. "
            "Leave the step that reads it outside the model."
        )
    return "float32" if declared.shape is None and is_float(np.dtype(found)) else found


def _spec(own: _Evidence, everyone: Sequence[_Evidence], batched: bool) -> TensorSpec:
    if own.axes is not None:
        shape = [f"{own.name}_{i}" if n is None else n for i, n in enumerate(own.axes)]
    else:
        shape = [_followed(index, size, everyone) for index, size in enumerate(own.seen or ())]
    if batched and shape and (own.axes is None or own.axes[0] is None):
        shape[0] = "batch"
    return TensorSpec(own.name, own.dtype, tuple(shape))


def _followed(index: int, size: int, everyone: Sequence[_Evidence]) -> int | str:
    """Tie an axis with no range to the same axis of another input, if that was seen as long."""
    for other in everyone:
        seen, axes = other.seen or (), other.axes or ()
        if other.stated and len(seen) == len(axes) > index and seen[index] == size:
            return f"{other.name}_{index}" if axes[index] is None else axes[index] or 0
    return size
