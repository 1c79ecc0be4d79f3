"""Keeps sizes symbolic where a model's Python would fix them at the example's."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from trtsmith.frontends.frameworks.torch.computed_scales import whole_part
from trtsmith.frontends.frameworks.torch.size_tensors import SizeTensors


@contextlib.contextmanager
def with_free_sizes(model: torch.nn.Module) -> Iterator[None]:
    """For the export, the files of the model's layers get another `int`, `float` and `len`."""
    sizes = SizeTensors()
    forms = {
        "int": _symbolic(int, whole_part, sizes),
        "float": _symbolic(float, torch.sym_float, sizes),
        "len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x),
    }
    with contextlib.ExitStack() as stack:
        for scope in _scopes(model):
            for name in forms.keys() - scope.keys():
                scope[name] = forms[name]
                stack.callback(scope.pop, name)
        stack.enter_context(sizes)
        yield


def _scopes(model: torch.nn.Module) -> Iterator[dict[str, Any]]:
    for kind in {base for layer in model.modules() for base in type(layer).__mro__}:
        methods = (each for each in vars(kind).values() if hasattr(each, "__globals__"))
        for scope in (each.__globals__ for each in methods):
            package = str(scope.get("__name__")).partition(".")[0]
            if package not in ("torch", "trtsmith", *sys.stdlib_module_names):
                yield scope


def _symbolic(real: type, convert: Callable[[Any], Any], sizes: SizeTensors) -> type:
    """Make a type that stands for a built-in one, but lets symbols through."""

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            value = sizes.number(args[0]) if len(args) == 1 else None
            if isinstance(value, torch.SymInt | torch.SymFloat):
                return convert(value)
            return real(*args, **kwargs) if value is None else real(value, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return Kind(real.__name__, (real,), {"dtype": np.dtype(real)})  # NumPy reads that.
