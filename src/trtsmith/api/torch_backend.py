"""The entry point of `torch.compile(model, backend="trtsmith")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtsmith.api.accelerate import accelerate
from trtsmith.errors import InputError
from trtsmith.formats.options.commands import AccelerateSpec
from trtsmith.inplace.compiled import CompiledGraph


def compile_graph(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Take one of Dynamo's graphs. The `options` are the keywords of `accelerate`."""
    known = [each.name for each in AccelerateSpec.declared()]
    given = dict(options or {})
    if mode or not set(known).issuperset(given):
        raise InputError(f"This backend has no mode, and these options: {', '.join(known)}.")
    AccelerateSpec.of(given)
    return CompiledGraph(graph, example_inputs, accelerate, given)
