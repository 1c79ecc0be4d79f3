"""Keeps a conversion of an exported file within the ranges that the file was verified for.

Beyond them the file may differ from the model that it came from, and no later check would see it.
"""

from collections.abc import Sequence
from dataclasses import replace

from trtsmith.core.shapes import Profile, Range, spell, with_batch
from trtsmith.errors import InputError
from trtsmith.formats.carried import carried_ranges
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.frontends.sources.pixel_inputs import channels_first, channels_last
from trtsmith.frontends.sources.source import Source
from trtsmith.graph.describe import input_specs


def with_verified_ranges(spec: ExportSpec, source: Source) -> ExportSpec:
    """Make those ranges the default."""
    profiles, names = _carried(source), {each.name for each in source.inputs}
    if not profiles or spec.shapes:
        return spec
    if spec.batch:
        profiles = [with_batch(each, spec.batch) for each in profiles]

    def default(name: str, axes: Sequence[Range]) -> Sequence[Range]:
        return channels_last(axes) if name in spec.uint8_images else axes

    shapes = [{n: default(n, each[n]) for n in names & each.keys()} for each in profiles]
    return replace(spec, shapes=shapes)  # type: ignore[arg-type]


def require_verified(profiles: Sequence[Profile], source: Source, spec: ExportSpec) -> None:
    """Refuse a wider range on any axis that the file leaves dynamic."""
    if not (carried := _carried(source)) or source.model is None:
        return
    stated = {each.name: each.shape for each in input_specs(source.model)}

    def beyond(asked: Profile, verified: Profile) -> str | None:
        for name in (name for name in asked if name in verified):
            axes = channels_first(asked[name]) if name in spec.uint8_images else asked[name]
            for size, new, old in zip(stated[name], axes, verified[name], strict=True):
                if not isinstance(size, int) and not old.min <= new.min <= new.max <= old.max:
                    return f"input {name!r} at {spell(verified[name])}, not {spell(axes)}"
        return None

    for asked in profiles:
        if all(faults := [beyond(asked, each) for each in carried]):
            raise InputError(
                f"The file was exported and verified for {faults[0]}. Keep within that range, or "
                "start from the model that it was exported from."
            )


def _carried(source: Source) -> Sequence[Profile]:
    """Return the ranges of those inputs that the graph still has, as after a cut."""
    if source.model is None or not (found := carried_ranges(source.metadata)):
        return ()
    ranks = {each.name: len(each.shape) for each in input_specs(source.model)}
    return [{n: axes for n, axes in p.items() if ranks.get(n) == len(axes)} for p in found.profiles]
