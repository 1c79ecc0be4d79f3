"""Watches the calls of some modules in one run: their forms, their time and their side effects."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from trtsmith.inplace import patterns
from trtsmith.inplace.candidates import Candidate
from trtsmith.inplace.guards import modes, seals
from trtsmith.inplace.guards.watch import first_change
from trtsmith.inplace.judging.job import Job
from trtsmith.inplace.judging.randomness import shared_state
from trtsmith.inplace.replacing import Replacement
from trtsmith.inplace.sites import Variant, new_outputs, shapes_of

MOST_VARIANTS = 4


class Obstacle(Exception):
    """No engine can stand for the module."""


class Unfit(Exception):
    """No engine can answer this call, but one may answer others."""


def observe(job: Job, candidates: Sequence[Candidate]) -> None:
    """Give each candidate its calls, and its variants or a refusal."""
    job.run(observers := [_Observer(each, job) for each in candidates])
    for each in observers:
        candidate = each.candidate
        fit = sum(variant.shapes.total() for variant in candidate.variants)
        if not candidate.refusal and fit < candidate.calls / 2:
            candidate.refuse(each.unfit)


class _Observer(Replacement):
    def __init__(self, candidate: Candidate, job: Job) -> None:
        super().__init__(candidate.site.module)
        self._job = job
        self.candidate, self.unfit, self._within = candidate, "", False

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._within:  # It calls itself.
            return self.original(*args, **kwargs)
        candidate = self.candidate
        call = None if candidate.refusal else self._noting(_Call, candidate, args, kwargs)
        self._within = True
        try:
            self._job.synchronize()
            began = time.perf_counter()
            result = self.original(*args, **kwargs)
            self._job.synchronize()
        finally:
            self._within = False
        candidate.calls += 1
        candidate.seconds += time.perf_counter() - began
        if call:
            self._noting(call.finish, result)
        return result

    def _noting(self, step: Any, *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except Obstacle as why:
            self.candidate.refuse(str(why))
        except Unfit as why:
            self.unfit = str(why)
        return None


class _Call:
    """All that a call could change, as it is beforehand."""

    def __init__(self, candidate: Candidate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._candidate, self._given = candidate, (args, kwargs)
        try:
            self._form, self._tensors = candidate.site.read(args, kwargs)
        except patterns.Opaque as kind:
            raise Unfit(
                f"Its arguments hold a Python object ({kind}), and an engine takes none."
            ) from None
        self._watch = watch = candidate.site.watched()
        if watch.obstacle:
            raise Unfit(watch.obstacle)
        if modes.is_intercepted():
            raise Unfit("A tracer or a hook is watching its layers.")
        if torch.is_grad_enabled() and (
            watch.wants_gradients() or any(each.requires_grad for each in self._tensors)
        ):
            raise Unfit("It is called with gradients on, and an engine has none.")
        if not self._tensors or not all(each.numel() for each in self._tensors):
            raise Unfit("It takes no tensor, or an empty one.")
        _require_bindable(self._tensors)
        self._copies = [each.detach().clone() for each in self._tensors]
        self._random, self._gradients = shared_state(), torch.is_grad_enabled()

    def finish(self, result: Any) -> None:
        self._require_no_side_effect()
        tensors = list(self._tensors)
        try:
            pattern = patterns.describe(result, tensors)
        except patterns.Opaque as kind:
            raise Unfit(
                f"Its result holds a Python object ({kind}), and an engine gives none."
            ) from None
        if not new_outputs(pattern, len(self._tensors)):
            raise Unfit("It returns no new tensor.")
        _require_bindable(outputs := tensors[len(self._tensors) :])
        held = {each.untyped_storage() for each in (*self._tensors, *self._watch.tensors)}
        if any(each.untyped_storage() in held for each in outputs):
            raise Obstacle(
                "It returns a view of an argument or of its own tensor, and an engine gives copies."
            )
        self._variant(pattern).shapes[shapes_of(self._tensors)] += 1

    def _require_no_side_effect(self) -> None:
        site = self._candidate.site
        if (now := site.watched()).state != self._watch.state:
            name = first_change(self._watch.values, now.values)
            raise Obstacle(
                f"Its calls change its state, in {name!r}, which an engine would freeze."
            )
        try:
            form, tensors = site.read(*self._given)
        except patterns.Opaque:
            form, tensors = None, []
        if (form and form.autocast != self._form.autocast) or (
            self._gradients != torch.is_grad_enabled()
        ):
            raise Obstacle("Its calls switch gradients or autocast for the code after them.")
        if (
            form != self._form
            or list(map(id, tensors)) != list(map(id, self._tensors))
            or not all(map(seals.same_bits, tensors, self._copies))
        ):
            raise Obstacle("Its calls change their inputs, which an engine cannot.")
        if shared_state() != self._random:
            raise Obstacle("It draws random numbers, and an engine would draw others.")

    def _variant(self, result: patterns.Pattern) -> Variant:
        variants = self._candidate.variants
        for known in variants:
            if (known.form, known.watch.state) == (self._form, self._watch.state):
                if known.result != result:
                    raise Obstacle("Beside its tensors, its result differs from call to call.")
                return known
        if len(variants) == MOST_VARIANTS:
            name = patterns.first_difference(variants[-1].form.arguments, self._form.arguments)
            name = name or first_change(variants[-1].watch.values, self._watch.values)
            raise Obstacle(
                f"It would need over {MOST_VARIANTS} engines, as {name!r} keeps changing. Pass "
                "what changes as a tensor."
            )
        variants.append(Variant(self._form, self._watch, len(self._given[0]), result))
        return variants[-1]


def _require_bindable(tensors: Sequence[torch.Tensor]) -> None:
    for each in tensors:
        if each.is_complex() or not seals.is_plain(each):
            raise Unfit(f"It takes or returns {each.dtype}, which an engine cannot.")
