"""One plan in several child processes, so that the kernels for its shapes compile side by side.

TensorRT-RTX compiles for seconds when a profile is first used, and again for each new shape.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import choose_profile
from trtsmith.core.side_by_side import room_for, side_by_side
from trtsmith.core.tensors import Shape, by_name
from trtsmith.core.workers import Workers
from trtsmith.runtime.isolated import SHARED, IsolatedEngine, Memory
from trtsmith.runtime.loaded_plan import Kernels
from trtsmith.runtime.runner import Runner

_CONTEXT_BYTES = 768 << 20  # What a process holds on the GPU before it loads a plan.
_SHAPES_EACH = 2  # Compiling about so many takes as long as starting on a profile.


def engines_that_fit(memory: Memory, plan_bytes: int, call_bytes: int) -> int:
    """Return how many engines like one that is loaded may run at once."""
    on_gpu = _CONTEXT_BYTES + plan_bytes + memory.scratch + 2 * call_bytes
    return min(1 + memory.free // 2 // on_gpu, room_for(2 * plan_bytes + 4 * call_bytes))


def processes_for(exact_profiles: int, shapes: int) -> int:
    """Return about how many processes a pool starts for so many shapes, if it has room."""
    return exact_profiles + max(1, math.ceil((shapes - exact_profiles) / _SHAPES_EACH))


@dataclass
class _Member:
    engine: IsolatedEngine | None = None  # It is started by its first call.
    shapes: dict[tuple[Shape, ...], int] = field(default_factory=dict)  # With their profiles.
    lock: threading.Lock = field(default_factory=threading.Lock)


class EnginePool(Runner):
    """A shape stays with its process, and a process with one profile as long as there is room.

    So nothing is compiled twice for a shape, and each profile that ran is in the kernel cache.
    """

    is_engine = True

    def __init__(
        self,
        path: Path,
        plugins: tuple[Path, ...],
        call_bytes: int,
        *,
        several: bool = True,
        workers: Workers | None = None,
        borrowed: Kernels | None = None,
    ) -> None:
        """`call_bytes` is the size of the largest call's inputs and outputs."""
        self._open = functools.partial(IsolatedEngine, path, plugins, workers, borrowed)
        self._lock, first = threading.Lock(), self._open()
        self._members = [_Member(first)]
        try:
            vars(self).update({name: getattr(first, name) for name in SHARED})
            self.room = engines_that_fit(first.memory(), path.stat().st_size, call_bytes)
        except BaseException:
            self.close()
            raise
        self._side_by_side = self.room if several else 1

    def __call__(self, inputs: Any) -> Arrays:
        with self._engine_for(inputs) as engine:
            return engine(inputs)

    def _device_seconds(self, inputs: Arrays, runs: int) -> list[float]:
        with self._engine_for(inputs) as engine:
            return engine._device_seconds(inputs, runs)

    @contextlib.contextmanager
    def _engine_for(self, inputs: Any) -> Iterator[IsolatedEngine]:
        member = self._member_for(by_name(inputs, self.inputs))
        with member.lock:
            member.engine = member.engine or self._open()
            yield member.engine

    def _member_for(self, inputs: Arrays) -> _Member:
        shapes = {spec.name: inputs[spec.name].shape for spec in self.inputs}
        key, profile = tuple(shapes.values()), choose_profile(self.profiles, shapes)
        with self._lock:
            members = self._members
            if known := [member for member in members if key in member.shapes]:
                return known[0]
            warm = [m for m in members if profile in m.shapes.values() or not m.shapes]
            if not (willing := [m for m in warm if len(m.shapes) < _SHAPES_EACH]):
                if len(members) < self._side_by_side:
                    members.append(_Member())
                    willing = members[-1:]
                else:
                    willing = warm or members
            member = min(willing, key=lambda each: len(each.shapes))
            member.shapes[key] = profile
            return member

    def close(self) -> None:
        engines = [member.engine for member in self._members if member.engine]
        with contextlib.ExitStack() as rest:  # For when this thread is being stopped.
            for engine in engines:
                rest.callback(engine.close)
            side_by_side(lambda engine: engine.close(), engines, len(engines))
