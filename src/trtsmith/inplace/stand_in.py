"""Answers a module's calls with its engines, and leaves to the module all that was not foreseen."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from trtsmith.errors import TrtsmithError
from trtsmith.inplace import patterns
from trtsmith.inplace.checking import fault_in_call
from trtsmith.inplace.engines import PartEngine
from trtsmith.inplace.guards import modes
from trtsmith.inplace.guards.watch import Watch, first_change
from trtsmith.inplace.replacing import Replacement
from trtsmith.inplace.results import Calls, label
from trtsmith.inplace.sites import Form, Shapes, Site, shapes_of

log = logging.getLogger(__name__)

SHAPE = "shape"
_FREE_LOOKS, _LONGEST_PAUSE = 4, 64


class Unforeseen(Exception):
    def __init__(self, cause: str, words: str) -> None:
        super().__init__(words)
        self.cause = cause


class _Answer(NamedTuple):
    result: Any
    engine: PartEngine
    tensors: list[Any]  # Those of the call.
    shapes: Shapes


def _differing(shapes: Shapes, fault: str) -> Unforeseen:
    return Unforeseen("differs", f"Its shapes are {list(shapes)}. {fault}")


class StandIn(Replacement):
    def __init__(self, site: Site, engines: Sequence[PartEngine], quiet: bool = False) -> None:
        super().__init__(site.module)
        self._site, self._quiet, self.calls = site, quiet, Calls()
        self._watch = site.watch or engines[0].variant.watch
        self._engines: dict[Form, dict[Any, PartEngine]] = {}
        for each in engines:
            self._engines.setdefault(each.variant.form, {})[each.variant.watch.state] = each
        self._fitting: dict[Any, Watch] = {}  # The latest of each state that has an engine.
        self._vain_looks = self._pause = 0

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._engines:
            return self.original(*args, **kwargs)
        try:
            answer = self._answer(args, kwargs)
        except Unforeseen as why:
            self._count(why)
        else:
            if answer.shapes not in answer.engine.faults:
                return self._first_of_its_shape(answer, self.original(*args, **kwargs))
            self.calls.on_engine += 1
            return answer.result
        return self.original(*args, **kwargs)

    def _first_of_its_shape(self, answer: _Answer, expected: Any) -> Any:
        """A build tries only some sizes of a range, and the code may branch at any other."""
        engine, shapes = answer.engine, answer.shapes
        if self._site.watched().state != engine.variant.watch.state:
            fault = "The module changes its state."
        else:
            fault = fault_in_call(engine, answer.tensors, answer.result, expected)
        engine.faults[shapes] = fault
        if fault:
            self._count(_differing(shapes, fault))
            return expected
        self.calls.on_engine += 1
        return answer.result

    def get_ready(self) -> None:
        if not self._watch.holds():
            self._watch = self._site.watched()

    def close(self) -> None:
        """Pass all calls on from now on, as something may still hold this."""
        engines, self._engines = self._engines, {}
        self.remove()
        for each in (each for by_state in engines.values() for each in by_state.values()):
            each.close()

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Answer:
        if modes.is_intercepted():
            raise Unforeseen("tracing", "A tracer or a hook is watching its layers.")
        try:
            form, tensors = self._site.read(args, kwargs)
        except patterns.Opaque as kind:
            raise Unforeseen("arguments", f"Its arguments hold a Python object ({kind}).") from None
        if (engines := self._engines.get(form)) is None:
            raise self._other_form(form)
        # The GPU starts first, and the module is checked meanwhile. A stale result is dropped.
        watch = self._watch
        answer = self._launch(engines, watch, tensors)
        if not watch.holds():
            watch = self._look_again(engines)
            answer = self._launch(engines, watch, tensors)
        if answer is None:
            raise self._changed(engines, watch)
        return answer

    def _launch(
        self, engines: dict[Any, PartEngine], watch: Watch, tensors: list[Any]
    ) -> _Answer | None:
        if torch.is_grad_enabled() and (
            any(each.requires_grad for each in tensors) or watch.wants_gradients()
        ):
            raise Unforeseen("gradients", "Gradients are on. Call it under torch.no_grad().")
        if (engine := engines.get(watch.state)) is None:
            return None
        if not engine.admits(shapes := shapes_of(tensors)):
            raise Unforeseen(SHAPE, f"Its run had no shapes like {list(shapes)}.")
        if fault := engine.faults.get(shapes):
            raise _differing(shapes, fault)
        try:
            result = patterns.rebuild(engine.variant.result, [*tensors, *engine(tensors)])
        except TrtsmithError as error:
            raise Unforeseen("error", f"Its engine failed. {error}") from None
        return _Answer(result, engine, tensors, shapes)

    def _look_again(self, engines: dict[Any, PartEngine]) -> Watch:
        """A look reads all that has changed, so a module that keeps changing gets ever fewer."""
        for known in tuple(self._fitting.values()):
            if known.holds():
                self._watch = known
                return known
        if self._pause:
            self._pause -= 1
            raise Unforeseen("changed", "It keeps changing.")
        self._watch = watch = self._site.watched()
        if fits := watch.state in engines:
            self._fitting[watch.state] = watch
        self._vain_looks = 0 if fits else self._vain_looks + 1
        self._pause = min(max(self._vain_looks - _FREE_LOOKS, 0) ** 2, _LONGEST_PAUSE)
        return watch

    def _changed(self, engines: dict[Any, PartEngine], watch: Watch) -> Unforeseen:
        if any(layer.training for layer in self.module.modules()):
            return Unforeseen("training", "It is in training mode.")
        if "changed" in self.calls.fallbacks:  # It has been logged, and naming the change is slow.
            return Unforeseen("changed", "")
        name = first_change(next(iter(engines.values())).variant.watch.values, watch.values)
        advice = "Call accelerate again or, under torch.compile, torch.compiler.reset()."
        return Unforeseen("changed", f"{name!r} has changed. {advice}")

    def _other_form(self, form: Form) -> Unforeseen:
        if any(known.arguments == form.arguments for known in self._engines):
            return Unforeseen("autocast", "Autocast is not as it was in its run.")
        known = next(iter(self._engines), form)
        name = patterns.first_difference(known.arguments, form.arguments)
        return Unforeseen("arguments", f"Its run had no call with such an argument {name!r}.")

    def _count(self, why: Unforeseen) -> None:
        counts = self.calls.fallbacks
        counts[why.cause] = counts.get(why.cause, 0) + 1
        if counts[why.cause] == 1 and not self._quiet:
            name = label(self._site.name)
            log.warning("A call of %s falls back to PyTorch, as will others like it. %s", name, why)
