"""All that decides an engine."""

import functools
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from trtsmith.core.shapes import Profile, Shapes, choose_profile
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.options.kinds import PORTABLE
from trtsmith.formats.records import Types, Workaround


@dataclass(frozen=True)
class Recipe:
    """With the repaired graph, it gives the engine, and nothing is searched for."""

    types: Types
    lowered: tuple[tuple[str, ...], ...] = ()  # The nodes that TensorRT refused, by round.
    bounds: Mapping[str, int] = field(default_factory=dict)  # By node, the room for its result.
    # By rewrite, the nodes that it replaces. In a proposal, None is for any that it applies to.
    rewrites: Mapping[str, Sequence[str] | None] = field(default_factory=dict)
    workarounds: tuple[Workaround, ...] = ()
    profiles: tuple[Profile, ...] = ()
    exact_profiles: tuple[Profile, ...] = ()
    settings: BuilderSettings = field(default_factory=BuilderSettings)

    @classmethod
    def of(cls, manifest: Manifest) -> "Recipe":
        flavour = manifest.tensorrt.flavour
        named = tuple(each for each in manifest.targets if flavour == "rtx" and each != PORTABLE)
        settings = manifest.builder or BuilderSettings(targets=named)  # An early one has none.
        return cls(
            manifest.recipe,
            manifest.lowered,
            manifest.bounds,
            manifest.rewrites,
            manifest.workarounds,
            manifest.profiles,
            manifest.exact_profiles,
            replace(settings, tensorrt=flavour),
        )

    def profile_for(self, shapes: Shapes) -> Profile:
        profiles = *self.profiles, *self.exact_profiles
        return profiles[choose_profile(profiles, shapes)]

    def without(self, rewrites: Collection[str]) -> "Recipe":
        return replace(
            self, rewrites={n: at for n, at in self.rewrites.items() if n not in rewrites}
        )

    def as_manifest_keys(self) -> dict[str, Any]:
        keys = {"types": "recipe", "settings": "builder"}
        return {keys.get(each.name, each.name): getattr(self, each.name) for each in fields(self)}

    @functools.cached_property
    def graph_key(self) -> str:
        """The same for all that give TensorRT one graph."""
        rewrites = sorted((name, nodes and tuple(nodes)) for name, nodes in self.rewrites.items())
        return _hash(self.lowered, self.bounds, self.types.key, rewrites, self.workarounds)

    @functools.cached_property
    def key(self) -> str:
        """The same for all that give one engine."""
        return _hash(self.graph_key, self.profiles, self.exact_profiles, self.settings)


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
