"""The user's run, made repeatable: each starts from the same target and the same random state."""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from trtsmith.errors import InputError
from trtsmith.formats.options.commands import AccelerateSpec
from trtsmith.formats.options.precisions import TOLERANCES
from trtsmith.inplace.guards import modes
from trtsmith.inplace.guards.inventory import Inventory
from trtsmith.inplace.judging.answers import Answer, Verdict, by_metric
from trtsmith.inplace.judging.randomness import Randomness
from trtsmith.inplace.judging.rollback import Rollback
from trtsmith.inplace.replacing import Replacement, installed, is_compiled

# An engine compiles in its first run, and has its CUDA graphs after the fourth.
_WARM_UP_RUNS, _WARM_UP_SECONDS = 5, 10.0
_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 30, 0.5


class Job:
    def __init__(
        self, inventory: Inventory, run: Callable[[], Any], spec: AccelerateSpec, gpu: int | None
    ) -> None:
        """Record the result as it is, and refuse a run that does not repeat it."""
        self._run, self._metric, self._gpu = run, spec.metric, gpu
        self._rollback, self._randomness = Rollback(inventory), Randomness(inventory, run)
        self._gradients: Callable[[], Any] = contextlib.nullcontext
        self._read: Callable[[Any], Any] = _copied if spec.metric else Answer
        self.notes: list[str] = []
        self.tolerance = TOLERANCES[spec.precision] if spec.tolerance is None else spec.tolerance
        in_bf16 = self._first_run(inventory)
        if in_bf16 and spec.tolerance is None and self.tolerance < TOLERANCES["bf16"]:
            self.tolerance = TOLERANCES["bf16"]
            self.notes.append(
                f"The pipeline itself runs in BF16, so its result gets that type's tolerance of "
                f"{self.tolerance:g}."
            )
        if not (again := self.judge()).passed:
            raise InputError(
                f"Two runs from the same random state differ, so no engine could be judged: "
                f"{again.words}. Return only what repeats, make generators and inputs within the "
                "run, and keep state within the target."
                + " Check that your metric gives 1 for equal results."
                * bool(spec.metric)
            )
        (self.seconds,) = self.in_turns(())

    def _first_run(self, inventory: Inventory) -> bool:
        """Do without gradients if the run can. Tell whether anything ran in BF16."""
        modules = inventory.modules.values()
        compiled = {layer for each in filter(is_compiled, modules) for layer in each.modules()}
        scouts = [_Scout(each) for each in modules if each not in compiled]
        self._expected, _ = self._once(scouts, self._read)
        if any(each.met_gradients for each in scouts) and torch.is_grad_enabled():
            self._gradients = torch.no_grad
            try:
                self._expected, _ = self._once((), self._read)
            except RuntimeError:  # It does need them.
                self._gradients = contextlib.nullcontext
            else:
                self.notes.append(
                    "The run had gradients on, and was repeated without. Only calls under "
                    "torch.no_grad() or torch.inference_mode() use the engines."
                )
        return any(each.met_bf16 for each in scouts)

    @property
    def has_floats(self) -> bool:
        """Tell whether the result is judged by values that any other rounding would move."""
        return not self._metric and any(a.dtype.kind == "f" for a in self._expected.arrays.values())

    def synchronize(self) -> None:
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)

    def reset(self) -> None:
        self._randomness.restore()
        self._rollback.restore()

    def _once(self, replacements: Sequence[Replacement], read: Any = None) -> tuple[Any, float]:
        self._randomness.restore()  # A build may have drawn numbers.
        try:
            with installed(replacements), self._gradients():
                self.synchronize()
                began = time.perf_counter()
                result = self._run()
                self.synchronize()
                seconds = time.perf_counter() - began
            return read and read(result), seconds  # It may be a part of the target.
        finally:
            self.reset()

    def run(self, replacements: Sequence[Replacement]) -> None:
        self._once(replacements)

    def judge(self, replacements: Sequence[Replacement] = ()) -> Verdict:
        found, _ = self._once(replacements, self._read)
        if self._metric:
            return by_metric(self._metric, found, _copied(self._expected))
        return found.against(self._expected, self.tolerance)

    def in_turns(
        self, *sides: Sequence[Replacement], figure: Callable[[float], Any] = float
    ) -> list[Any]:
        """Warm up, and time the run with each side in turn, so that all meet the same load.

        Return each side's median. `figure` is called after each run with its seconds, and gives
        what is counted in their place.
        """

        def turns(least: int, most: int, seconds: float) -> tuple[list[list[Any]], float]:
            rows: list[list[Any]] = []
            spent = latest = 0.0
            while len(rows) < least or (len(rows) < most and spent < seconds):
                laps = [(lap := self._once(side)[1], figure(lap)) for side in sides]
                rows.append([counted for _, counted in laps])
                spent += (latest := statistics.mean(lap for lap, _ in laps))
            return rows, latest

        if self._gpu is None:  # A rehearsal decides nothing by its times.
            return turns(1, 1, 0)[0][0]
        is_long = turns(2, _WARM_UP_RUNS, _WARM_UP_SECONDS)[1] > _WARM_UP_SECONDS
        rows, _ = turns(1 if is_long else _LEAST_RUNS, _MOST_RUNS, _SECONDS)
        return np.median(rows, axis=0).tolist()


class _Scout(Replacement):
    met_gradients = met_bf16 = False

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for weight in self.module.parameters(recurse=False):
            self.met_gradients |= weight.requires_grad and torch.is_grad_enabled()
            self.met_bf16 |= torch.bfloat16 in (weight.dtype, *modes.autocast())
        return self.original(*args, **kwargs)


def _copied(result: Any) -> Any:
    """A result with gradients cannot be copied as it is."""
    tensors = Inventory(result).tensors.values()
    return copy.deepcopy(result, {id(each): each.detach().clone() for each in tensors})
