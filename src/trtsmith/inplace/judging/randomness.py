"""The random state that a run starts from."""

import contextlib
import pickle
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trtsmith.inplace.guards import code
from trtsmith.inplace.guards.inventory import GENERATORS, Inventory, state_of


def _shared() -> list[Any]:
    """List the generators of PyTorch, NumPy and Python that serve where none is named."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *gpus, np.random.mtrand._rand, random.random.__self__]  # type: ignore[attr-defined]


def shared_state() -> list[bytes]:
    states = map(state_of, _shared())
    return [s.numpy().tobytes() if torch.is_tensor(s) else pickle.dumps(s) for s in states]


class Randomness:
    """The state of the shared generators, and of those that the target or the run holds."""

    def __init__(self, inventory: Inventory, run: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.init()
        held = [
            *inventory.unsignalled.values(),
            *Inventory(list(_read_by(run))).unsignalled.values(),
        ]
        generators = [*_shared(), *(each for each in held if isinstance(each, GENERATORS))]
        self._states = [(each, state_of(each)) for each in generators]

    def restore(self) -> None:
        for generator, state in self._states:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)


def _read_by(run: Any) -> Iterator[Any]:
    """Yield the variables of a function, or the arguments of a partial one."""
    yield from (getattr(run, name, None) for name in ("args", "keywords", "__self__"))
    function = getattr(run, "func", None) or getattr(run, "__func__", run)
    if isinstance(function, types.FunctionType):
        yield function.__defaults__
        yield from map(function.__globals__.get, code.names_in(function.__code__))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
