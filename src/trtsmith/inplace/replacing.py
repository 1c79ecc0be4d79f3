"""Takes the place of one module's `forward`. The module keeps its class, hooks and attributes."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch


class Replacement:
    """Passes calls on. Copies and pickles of the module are made without it."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.shadowed = vars(module).get("forward")  # What the instance itself had there.
        self._getter = functools.partial(_own_state, module)

    @property
    def original(self) -> Any:
        if self.shadowed is not None:
            return self.shadowed
        return type(self.module).forward.__get__(self.module)

    @property
    def __wrapped__(self) -> Any:  # By this, `inspect.signature` gives the module's own.
        return self.original

    def __getattr__(self, name: str) -> Any:
        if name in ("module", "shadowed", "__deepcopy__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # It traces the module's own code.
            return self.original(*args, **kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.original,), 0)

    def install(self) -> None:
        fields = vars(self.module)
        if fields.get("forward") is not self:
            self.shadowed = fields.get("forward")
        fields.setdefault("__getstate__", self._getter)
        fields["forward"] = self

    def get_ready(self) -> None:
        """Do what the first call would have to, now that all replacements are in place."""

    def remove(self) -> None:
        """What others have put over it meanwhile stays."""
        fields = vars(self.module)
        if fields.get("forward") is self:
            if self.shadowed is None:
                del fields["forward"]
            else:
                fields["forward"] = self.shadowed
        if not isinstance(fields.get("forward"), Replacement) and _is_getter(fields):
            del fields["__getstate__"]


@contextlib.contextmanager
def installed(replacements: Sequence[Replacement]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in replacements:
            stack.callback(each.remove)
            each.install()
        for each in replacements:
            each.get_ready()
        yield


def is_compiled(module: torch.nn.Module) -> bool:
    """Its layers are not called from Python."""
    by_dynamo = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return isinstance(module, torch.jit.ScriptModule) or by_dynamo


def _is_getter(fields: dict[str, Any]) -> bool:
    return getattr(fields.get("__getstate__"), "func", None) is _own_state


def own_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a module's attributes as they would be with nothing replaced."""
    own = dict(fields)
    if _is_getter(own):
        del own["__getstate__"]
    while isinstance(forward := own.get("forward"), Replacement):
        if forward.shadowed is None:
            del own["forward"]
        else:
            own["forward"] = forward.shadowed
    return own


def _own_state(module: Any) -> Any:
    kind: Any = type(module)
    state = kind.__getstate__(module)
    return own_fields(state) if isinstance(state, dict) else state
