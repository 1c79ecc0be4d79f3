"""The choices that make one engine of a graph differ from another that computes the same."""

import itertools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from trtsmith.core.shapes import Profile
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.records import Workaround
from trtsmith.passes import rewrites
from trtsmith.passes.rewrites import AS_IT_IS
from trtsmith.passes.workarounds import apply_workarounds, in_words
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Variant:
    """The choices that change an engine's speed and not its function."""

    rewrites: Collection[str]  # The rules, or by rule the only nodes that it may replace.
    settings: BuilderSettings
    exact: bool = True
    workarounds: tuple[Workaround, ...] = ()
    dropped: Mapping[str, str] = field(default_factory=dict)  # Rewrites, and the miss of each.
    forms: Mapping[str, str] = field(default_factory=dict)  # By node, the one rule that was timed.
    idle: tuple[Profile, ...] = ()  # The exact profiles that gain nothing.
    failure: str | None = None  # Why it could not run while it had exact profiles.

    def notes(self, tensorrt: str) -> tuple[str, ...]:
        dropped = (
            f"The rewrite {rule} was dropped, as it causes a miss. {miss}"
            for rule, miss in self.dropped.items()
            if rule not in self.rewrites
        )
        notes = [*(in_words(workaround, tensorrt) for workaround in self.workarounds), *dropped]
        if self.failure:
            notes.append(
                f"The engine has no exact profiles, as it failed with them. {self.failure}"
            )
        return tuple(notes)


def edited(typed: ir.Model, variant: Variant) -> tuple[ir.Model, dict[str, list[str]], Variant]:
    """Return TensorRT's graph, what the rewrites replaced, and the variant as it was applied."""
    graph, rewritten = rewrites.apply_rewrites(typed, variant.rewrites, variant.forms)
    graph, applied = apply_workarounds(graph, variant.workarounds)
    return graph, rewritten, replace(variant, workarounds=applied)


def without_culprits(
    variant: Variant,
    applied: Collection[str],
    verification: Verification,
    passing: Callable[[Sequence[Variant]], list[bool]],
) -> Variant | None:
    """Drop the one rewrite that causes a miss, or else all if they do so together."""
    if not applied:
        return None
    log.info("Checking whether a rewrite causes the miss")

    def without(rules: Collection[str]) -> Variant:
        dropped = {**variant.dropped, **dict.fromkeys(rules, verification.first_miss())}
        kept = tuple(rule for rule in variant.rewrites if rule not in rules)
        forms = {n: AS_IT_IS if r in rules else r for n, r in variant.forms.items()}
        return replace(variant, rewrites=kept, forms=forms, dropped=dropped)

    if not passing([without(applied)])[0]:
        return None
    fewer = [without([rule]) for rule in applied] if len(applied) > 1 else []
    return next(itertools.compress(fewer, passing(fewer)), without(applied))
