"""What PyTorch's exporters lack, written in operations that they have. Each file holds one kind.

A file has `DESCRIPTION`, and `FORMS`: for each operator, a function of the same arguments that
returns NotImplemented where the exporters need no help. Only the export sees these.
"""

from collections.abc import Iterable
from typing import Any

from trtsmith.frontends.frameworks.torch.decompositions import (
    adaptive_pooling,
    folded_batch,
    inverses,
    order_statistics,
    packed_sequences,
    vision,
)
from trtsmith.frontends.frameworks.torch.substitutes import Function

_KINDS = adaptive_pooling, folded_batch, inverses, order_statistics, packed_sequences, vision


def _substitute(form: Function) -> Function:
    def call(_: Function, /, *args: Any, **kwargs: Any) -> Any:
        return form(*args, **kwargs)

    return call


SUBSTITUTES = {name: _substitute(form) for kind in _KINDS for name, form in kind.FORMS.items()}


def descriptions(used: Iterable[str]) -> tuple[str, ...]:
    names = set(used)
    return tuple(kind.DESCRIPTION for kind in _KINDS if names & kind.FORMS.keys())
