"""Suggests a `--shape` that suits an input, for an error that asks for one."""

from collections.abc import Mapping, Sequence

from trtsmith.core import commands
from trtsmith.core.shapes import Profile, spell
from trtsmith.core.tensors import is_ids, is_mask
from trtsmith.frontends.frameworks.adapter import Parameters

_BATCH, _LONGEST = "1:8:32", 128
_BY_NAME: dict[str, list[object]] = {
    "input_values": ["4000:16000:160000"],
    "timestep": [],
    "timesteps": [],
    "pixel_values": [3, 224, 224],
    "images": [3, 224, 224],
    "image": [3, 224, 224],
}


def shape_options(names: Sequence[str], model: Parameters, shapes: Sequence[Profile]) -> str:
    """Spell the option for each input. The batch and the length follow those that were given."""
    given: Mapping[str, Sequence[object]] = shapes[0] if shapes else {}
    hints = {name: _axes(name, model, given) for name in names}
    return " ".join(f"--shape {commands.quote(f'{n}={spell(a)}')}" for n, a in hints.items())


def _axes(name: str, model: Parameters, given: Mapping[str, Sequence[object]]) -> list[object]:
    lead = next((axes for axes in given.values() if axes), [_BATCH])
    longest = min(_LONGEST, model.most_tokens or _LONGEST)
    length = f"1:{max(1, longest // 4)}:{longest}"
    if is_ids(name) or (is_mask(name) and "pixel" not in name):
        return [lead[0], lead[1] if len(lead) in (2, 3) else length]
    axes, named = model.likely_axes, _BY_NAME.get(name)
    is_first = name == next((each.name for each in model.inputs), name)
    if axes is not None and is_first and (named is None or len(named) == len(axes)):
        return [lead[0], *(length if size is None else size for size in axes)]
    return [lead[0], *(["SIZE", "..."] if named is None else named)]
