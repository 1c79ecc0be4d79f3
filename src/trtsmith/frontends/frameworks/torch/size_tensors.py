"""Follows sizes through the small tensors that a model keeps them in, as deformable attention does.

`torch.export` takes whatever is read from a tensor for data, and can decide nothing by it.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree
from torch.utils.weak import WeakTensorKeyDictionary

_MOST_VALUES = 64
_OPERATORS = "add", "sub", "mul", "floordiv", "truediv", "mod", "eq", "ne", "lt", "le", "gt", "ge"
_ALIASES = {"div": "truediv", "floor_divide": "floordiv", "remainder": "mod"}
_ARITHMETIC = {
    name: getattr(operator, _ALIASES.get(name, name)) for name in (*_OPERATORS, *_ALIASES)
}
_OTHERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clone", "contiguous", "cpu", "detach", "int", "long"), lambda x: x),
    "to": lambda x, *_, **__: x,
    "getitem": operator.getitem,
    "unbind": lambda x, dim=0: tuple(np.moveaxis(x, dim, 0)),
    "flip": lambda x, dims: np.flip(x, dims),
    "sum": lambda x, dim=None: x.sum(dim),
    "prod": lambda x, dim=None: x.prod(dim),
    "cumsum": lambda x, dim: x.cumsum(dim),
    "all": lambda x: functools.reduce(operator.and_, x.flat),
    "new_zeros": lambda _, size: np.zeros(size, object),
    "cat": lambda parts, dim=0: np.concatenate(parts, dim),
    "stack": lambda parts, dim=0: np.stack(parts, dim),
}
_READERS: dict[str, Callable[[np.ndarray], Any]] = {
    "item": np.ndarray.item,
    "tolist": np.ndarray.tolist,
    "bool": lambda x: bool(x.item()),
    "index": lambda x: int(x.item()),
}
# These take sizes as arguments, and no second tensor.
_SIZED = {
    "expand", "interpolate", "narrow", "new_full", "new_ones", "new_zeros", "repeat", "reshape",
    "split", "split_with_sizes", "unflatten", "view",
}  # fmt: skip
_MAKERS = {"arange", "empty", "full", "linspace", "ones", "zeros"}


class SizeTensors(torch.overrides.TorchFunctionMode):
    """Computes beside such a tensor what it holds, and gives that wherever Python reads it."""

    def __init__(self) -> None:
        super().__init__()
        self._known = WeakTensorKeyDictionary()

    def values(self, tensor: Any) -> np.ndarray | None:
        """Return its elements, if they are known and it has not been written since."""
        if not isinstance(tensor, torch.Tensor) or tensor not in self._known:
            return None
        version, values = self._known[tensor]
        return values if version == tensor._version else None

    def number(self, value: Any) -> Any:
        """Return the one element of a known tensor, and anything else as it is."""
        if isinstance(value, slice):
            return slice(*map(self.number, (value.start, value.stop, value.step)))
        values = self.values(value)
        return values.item() if values is not None and not values.ndim else value

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        whole, kwargs = getattr(function, "__name__", ""), kwargs or {}
        name = whole[2:-2] if whole.startswith("__") else whole
        if name in ("tensor", "as_tensor") and args and (values := _as_array(args[0])) is not None:
            return self._note(_as_tensor(values, **kwargs), values)
        if name in _READERS and (values := self.values(args[0])) is not None:
            return _READERS[name](values)
        if name in _SIZED or name in _MAKERS or name == "getitem":
            own = args[: name not in _MAKERS]
            sizes, kwargs = _pytree.tree_map(self.number, (args[len(own) :], kwargs))
            args = (*own, *sizes)
        if name == "linspace" and isinstance(args[2:3] and args[2], torch.SymInt):
            return _linspace(*args, **kwargs)
        return self._note(function(*args, **kwargs), self._beside(name, args, kwargs))

    def _beside(self, name: str, args: Any, kwargs: Any) -> Any:
        """Do the same to the elements, if all of its tensors are known."""
        tensors = [x for x in _pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if not tensors or any(self.values(each) is None for each in tensors):
            return None
        args, kwargs = _pytree.tree_map_only(torch.Tensor, self.values, (args, kwargs))
        if name.removeprefix("r") in _ARITHMETIC and name not in _ARITHMETIC:
            name, args = name[1:], args[::-1]
        if name in _ARITHMETIC and len(args) == 2 and not kwargs:
            return np.frompyfunc(_ARITHMETIC[name], 2, 1)(*map(_boxed, args))
        try:
            return _OTHERS[name](*args, **kwargs) if name in _OTHERS else None
        except (TypeError, IndexError):  # A form that is not followed. Its result is plain data.
            return None

    def _note(self, result: Any, values: Any) -> Any:
        if isinstance(result, tuple) and isinstance(values, tuple):
            for pair in zip(result, values, strict=True):
                self._note(*pair)
        elif isinstance(result, torch.Tensor) and values is not None:
            array = _boxed(values)
            if array.shape == result.shape and all(_suits(x, result.dtype) for x in array.flat):
                self._known[result] = result._version, array
        return result


def _suits(number: Any, dtype: torch.dtype) -> bool:
    """Tell whether a tensor of this type holds it as it is. A cast may have changed it."""
    if isinstance(number, bool | torch.SymBool):
        return dtype == torch.bool
    if isinstance(number, int | torch.SymInt):
        return dtype in (torch.int32, torch.int64)
    return dtype in (torch.float32, torch.float64)


def _boxed(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    box = np.empty((), object)
    box[()] = value
    return box


def _as_array(data: Any) -> np.ndarray | None:
    """Return a few sizes, which may be nested in lists, as an array of objects."""
    if isinstance(data, int | torch.SymInt) and not isinstance(data, bool):
        return _boxed(data)
    if not isinstance(data, list | tuple) or not 0 < len(data) <= _MOST_VALUES:
        return None
    parts = [part for part in map(_as_array, data) if part is not None]
    if len(parts) < len(data) or len({part.shape for part in parts}) > 1:
        return None
    return np.stack(parts) if len(parts) * parts[0].size <= _MOST_VALUES else None


def _as_tensor(values: np.ndarray, dtype: Any = None, device: Any = None, **_: Any) -> torch.Tensor:
    """PyTorch's own would fix each size at the example's."""
    each = [torch.scalar_tensor(x, dtype=dtype or torch.int64, device=device) for x in values.flat]
    return torch.stack(each).reshape(values.shape)


def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, device: Any = None) -> Any:
    """Likewise for its count of steps."""
    first, last, gaps = (torch.scalar_tensor(x, device=device) for x in (start, end, steps - 1))
    places = torch.arange(steps, device=device)
    return (first + places * (last - first) / gaps.clamp(min=1)).to(dtype or torch.float32)
