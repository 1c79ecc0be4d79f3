"""A user's own operators in a PyTorch model, and the functions that were given for them."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree

from trtsmith.errors import InputError
from trtsmith.frontends.frameworks.adapter import summary
from trtsmith.frontends.frameworks.torch import computed_scales, decompositions
from trtsmith.frontends.frameworks.torch.substitutes import Function, Substituting, onnx_node

Equivalents = Mapping[str, Function | None]  # None for an ONNX function, which is inlined later.


@contextlib.contextmanager
def exporting(equivalents: Equivalents, used: dict[str, None]) -> Iterator[None]:
    """Decompose what the exporters lack, and replace these operators. Note the names in `used`."""

    def replace(name: str, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        if (function := equivalents[name]) is None:
            return _as_node(name, real, args, kwargs)
        return function(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for layer in (torch.nn.RNNBase, torch.nn.LSTM):  # Their checks pin a packed batch's size.
            stack.enter_context(mock.patch.object(layer, "check_forward_args", lambda *_: None))
        stack.enter_context(Substituting(decompositions.SUBSTITUTES, used))
        stack.enter_context(Substituting({"aten::interpolate": computed_scales.interpolate}, {}))
        stack.enter_context(_intercepting(list(equivalents), replace, used))
        yield


def falling_back(equivalents: Equivalents, failures: dict[str, str]) -> Any:
    """Use a function only where its operator fails, and note why in `failures`."""

    def attempt(name: str, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(*args, **kwargs)
        except Exception as error:
            if (function := equivalents[name]) is None:
                raise InputError(
                    f"{name} fails in PyTorch, where an ONNX function cannot take its place. "
                    f"{summary(error)} Check the inputs, or give --operator a PyTorch function."
                ) from error
            failure = summary(error)
        result = function(*args, **kwargs)
        failures.setdefault(name, failure)
        return result

    return _intercepting(list(equivalents), attempt, {})


@contextlib.contextmanager
def _intercepting(names: Sequence[str], handle: Function, used: dict[str, None]) -> Iterator[None]:
    """Call `handle(name, real, ...)` for each operator or `autograd.Function` of these names."""
    with contextlib.ExitStack() as stack:
        for name in names:
            handler = functools.partial(handle, name)
            stack.enter_context(Substituting({name: handler}, used))
            for kind in {k for k in _subclasses(torch.autograd.Function) if k.__name__ == name}:
                stack.enter_context(_redirected(kind, handler, used))
        yield


def _subclasses(base: Any) -> Iterator[Any]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


@contextlib.contextmanager
def _redirected(kind: Any, handle: Function, used: dict[str, None]) -> Iterator[None]:
    """Replace `forward`, since models often hold `apply` under a name of their own."""
    real, leading = kind.forward, int(kind.setup_context is torch.autograd.Function.setup_context)

    @functools.wraps(real)
    def forward(*args: Any) -> Any:
        used[kind.__name__] = None
        return handle(functools.partial(real, *args[:leading]), *args[leading:])

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(kind, "forward", staticmethod(forward)))
        if "symbolic" in vars(kind):  # TorchScript's exporter would prefer it.
            stack.callback(setattr, kind, "symbolic", vars(kind)["symbolic"])
            del kind.symbolic
        yield


def _as_node(name: str, real: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Export a call as one node. Its tensors are the inputs, and the rest are attributes."""
    inputs: list[torch.Tensor | None] = []
    attributes = {}
    for key, value in _arguments(name, real, args, kwargs).items():
        if tensors := [v for v in _pytree.tree_leaves(value) if isinstance(v, torch.Tensor)]:
            inputs += tensors
        elif value is None:
            inputs.append(None)
        elif value not in ([], ()):
            attributes[key] = value
    while inputs and inputs[-1] is None:
        inputs.pop()
    # Only the results' shapes are wanted, so the operator may read its inputs' values.
    with torch._C.DisableTorchFunction() if torch.jit.is_tracing() else contextlib.nullcontext():
        results, nesting = _pytree.tree_flatten(real(*args, **kwargs))
    operator = name if "::" in name else f"autograd::{name}"
    outputs = onnx_node(operator, inputs, attributes, [(t.dtype, t.shape) for t in results])
    return _pytree.tree_unflatten(outputs, nesting)


def _arguments(name: str, real: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Name each argument of a call, with the defaults of those that are left out."""
    if "::" not in name:
        bound = inspect.signature(real).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments
    if not hasattr(real, "_schema"):
        packet = functools.reduce(getattr, name.split("::"), torch.ops)
        real = getattr(packet, "default", None) or getattr(packet, packet.overloads()[0])
    return {
        each.name: args[index] if index < len(args) else kwargs.get(each.name, each.default_value)
        for index, each in enumerate(real._schema.arguments)
    }
