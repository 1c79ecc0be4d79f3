"""How named arrays become a call of a model's Python method."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from trtsmith.core import trees
from trtsmith.errors import InputError
from trtsmith.frontends.frameworks.adapter import Declared, Parameters

_Kind = inspect.Parameter


class Calling:
    """Calls a method. An example fixes the arguments, with their nesting and constants.

    Without one, each parameter may be an input, and those with no default must be.
    """

    def __init__(self, parameters: Iterable[inspect.Parameter], example: Any) -> None:
        listed = list(parameters)
        kinds = {parameter.kind for parameter in listed}
        named = [p for p in listed if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        self.positional = [p.name for p in named if p.kind != _Kind.KEYWORD_ONLY]
        self._by_keyword = {p.name for p in named if p.kind != _Kind.POSITIONAL_ONLY}
        self._takes_more = _Kind.VAR_POSITIONAL in kinds
        self._takes_keywords = _Kind.VAR_KEYWORD in kinds
        self._order = [parameter.name for parameter in named]
        self._tree: trees.Tree | None = None
        self.shown: dict[str, Any] = {}  # The example's arguments.
        if example is None:
            inputs = tuple(Declared(p.name, required=p.default is p.empty) for p in named)
        else:
            self.shown = self._bind(example)
            self._tree, tensors = trees.flatten(self.shown, _name)
            inputs = tuple(replace(each, name=name) for name, each in tensors.items())
            named = [p for p in named if p.name not in self.shown]
        self.defaults = {
            p.name: p.default for p in named if isinstance(p.default, bool | int | float | str)
        }
        self.parameters = Parameters(
            inputs,
            example is None and (self._takes_more or self._takes_keywords),
            tuple(p.name for p in named if p.default is None and _may_be_tensor(p)),
        )

    @classmethod
    def of(cls, method: Callable[..., Any], example: Any) -> "Calling":
        return cls(inspect.signature(method).parameters.values(), example)

    def _bind(self, example: Any) -> dict[str, Any]:
        if isinstance(example, Mapping):
            unknown = [name for name in example if name not in self._order]
            if not unknown or self._takes_keywords:
                return {name: example[name] for name in (*self._order, *unknown) if name in example}
            raise InputError(
                f"The model has no parameter {unknown[0]!r}; it has {', '.join(self._order)}. "
                "If it takes this dict as one argument, put the dict in a tuple."
            )
        values = example if isinstance(example, tuple | list) else (example,)
        if len(values) > len(self.positional):
            if not self._takes_more:
                raise InputError(
                    f"There are {len(values)} example inputs, and the model takes "
                    f"{len(self.positional)}. If they are one argument, put them in a tuple."
                )
            self.positional += [f"input_{i}" for i in range(len(self.positional), len(values))]
        return dict(zip(self.positional, values, strict=False))

    def takes(self, name: str) -> bool:
        return name in self._by_keyword

    def tree(self, names: Iterable[str]) -> trees.Tree:
        """Describe the arguments by parameter name, for a call with these inputs."""
        items = [[name, {"kind": "tensor", "name": name}] for name in names]
        return self._tree or {"kind": "dict", "items": items}

    def call(self, method: Callable[..., Any], tensors: Mapping[str, Any], /, **more: Any) -> Any:
        # Leading arguments go by position, which is all that some wrappers pass on.
        given = trees.refill(self._tree, self.shown, tensors) if self._tree else dict(tensors)
        keywords = given | more
        leading = []
        for name in self.positional:
            if name not in keywords:
                break
            leading.append(keywords.pop(name))
        if self._takes_more and (not self._order or not self._takes_keywords):
            leading += [keywords.pop(k) for k in list(keywords) if k not in self._by_keyword]
        return method(*leading, **keywords)


def _may_be_tensor(parameter: inspect.Parameter) -> bool:
    hint = str(parameter.annotation)
    return parameter.annotation is parameter.empty or "Tensor" in hint or "Any" in hint


def _name(route: trees.Route, declared: Declared) -> str:
    return declared.name or trees.dotted(route)
