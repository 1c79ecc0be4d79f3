"""The variables of a TensorFlow model, and those of Keras 3 as further inputs and outputs."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trtsmith.frontends.frameworks.state import Carrier, Variables


class ModelVariables(Variables):
    def __init__(self, model: Any) -> None:
        """A random layer's seeds move too, but that is randomness."""
        named = [  # Keras lists no RNN's states among the variables.
            (f"{layer.name}.{index}", each)
            for layer in getattr(model, "_flatten_layers", tuple)()
            if getattr(layer, "stateful", False)
            for index, each in enumerate(tf.nest.flatten(getattr(layer, "states", None) or ()))
            if each is not None
        ]
        for each in getattr(model, "variables", ()):
            name = str(getattr(each, "path", each.name)).replace("/", ".")
            named += [] if "seed_generator" in name else [(name, each)]
        self._held = held = dict[str, Any]()
        seen = set[int]()  # A wrapper lists the states of its layers too.
        for name, each in named:
            if id(each) not in seen:
                seen.add(id(each))
                held[f"{name}_{len(held)}" if name in held else name] = each
        super().__init__(
            lambda: {name: np.array(each.numpy()) for name, each in held.items()},
            lambda name, value: held[name].assign(value),
        )

    def has_written(self) -> bool:
        return bool(self._changed())

    def carrier(self, moving: Collection[str]) -> Carrier:
        kind = getattr(sys.modules.get("keras"), "Variable", ())  # Keras 2 has none of its own.
        written = {*moving, *self._changed()}
        held = {n: v for n, v in self._held.items() if n in written and isinstance(v, kind)}
        return _KerasCarrier(held, {name: self._start[name] for name in held})


class _KerasCarrier(Carrier):
    def __init__(self, variables: dict[str, Any], start: dict[str, np.ndarray]) -> None:
        self._variables, self.start = variables, start

    @contextlib.contextmanager
    def holding(self, model: Any, state: dict[str, Any]) -> Iterator[dict[str, Any]]:
        after: dict[str, Any] = {}
        given = [(self._variables[name], value) for name, value in state.items()]
        with sys.modules["keras"].StatelessScope(given) as scope:
            yield after
        after |= {name: scope.get_current_value(each) for name, each in self._variables.items()}
