"""What `torch.compile` calls in place of one graph. It builds in the first call that it gets."""

import collections
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtsmith.errors import InputError
from trtsmith.inplace.dynamo_graphs import Layout
from trtsmith.inplace.guards import seals
from trtsmith.inplace.results import PYTORCH, Acceleration
from trtsmith.inplace.stand_in import SHAPE

log = logging.getLogger(__name__)

Accelerate = Callable[..., Acceleration]

_MOST_OWNERS = 32  # Dynamo gives one graph to all instances of a class.
_MOST_BUILDS = 4  # For one of them, as its shapes widen.


class CompiledGraph:
    def __init__(
        self, graph: Any, examples: Sequence[Any], accelerate: Accelerate, options: dict[str, Any]
    ) -> None:
        self._graph, self._layout = graph, Layout(graph, examples)
        self._accelerate, self._options = accelerate, options
        self._owners: dict[tuple[int, ...], _Owner] = {}
        self._told: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        layout = self._layout
        key = tuple(map(id, map(arguments.__getitem__, layout.weights)))
        if (owner := self._owners.get(key) or self._new_owner(key, arguments)) is None:
            return self._graph(*arguments)
        return owner([arguments[place] for place in layout.inputs])

    def _new_owner(self, key: tuple[int, ...], arguments: Sequence[Any]) -> "_Owner | None":
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        options = self._options
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            self._tell("A graph falls back to PyTorch, as gradients are on. Use torch.no_grad().")
            return None
        if len(self._owners) == _MOST_OWNERS:
            self._tell(f"A graph falls back to PyTorch after {_MOST_OWNERS} sets of weights.")
            return None
        if options.get("device") is None and not any(each.is_cuda for each in tensors):
            if torch.cuda.is_available():
                self._tell("A graph stays in PyTorch, as its tensors are on the CPU.")
                return None
            self._tell("There is no GPU, so a graph is built for ONNX Runtime, and not TensorRT.")
            options = {"precision": "fp32"} | options | {"device": "cpu"}
        with self._lock:
            if key not in self._owners:
                self._owners[key] = _Owner(self._layout, arguments, self._accelerate, options)
        return self._owners[key]

    def _tell(self, words: str) -> None:
        if words not in self._told:
            self._told.add(words)
            log.warning("%s", words)


class _Owner:
    """The graph with one set of weights."""

    def __init__(
        self, layout: Layout, given: Sequence[Any], accelerate: Accelerate, options: dict[str, Any]
    ) -> None:
        self._module, self._accelerate, self._options = layout.module(given), accelerate, options
        self._ends_at_a_break = layout.ends_at_a_break
        self._calls: list[list[Any]] = []  # One for each build so far.
        self._fallbacks: dict[str, int] = {}
        self._settled, self._lock = False, threading.Lock()

    def __call__(self, inputs: list[Any]) -> Any:
        if self._settled:
            return self._module.forward(*inputs)
        with self._lock:  # A build runs the module, with other code in place of its `forward`.
            if not self._calls:
                self._build_with(inputs)
            missed = self._fallbacks.get(SHAPE)
            result = self._module.forward(*inputs)
            if missed != self._fallbacks.get(SHAPE) and not self._settled:
                self._build_with(inputs)
            return result

    def _build_with(self, inputs: list[Any]) -> None:
        """Build for the range of this call and the earlier ones that led to a build."""
        module, calls = self._module, [*self._calls, _copies(inputs)]

        def run() -> list[Any]:
            results = [module(*_copies(call)) for call in calls]
            if self._ends_at_a_break and any(map(_overlap, results)):
                raise InputError(
                    "The code after its graph break may write through views of one tensor, and "
                    "an engine gives copies. Clone the view, or remove the break."
                )
            return results

        try:
            result = self._accelerate(module, run, **self._options)
        except InputError as error:
            refusal = str(error)
        else:
            log.info("%s", result)
            built = [part for part in result.parts if part.runs_on != PYTORCH]
            refusal = "" if built else " ".join(part.reason for part in result.parts[:1])
            self._fallbacks = built[0].calls.fallbacks if built else {}
        if refusal:
            log.warning("A graph stays in PyTorch. %s", refusal)
        self._settled = bool(refusal) or len(calls) == _MOST_BUILDS
        self._calls = [] if self._settled else calls


def _overlap(outputs: Sequence[Any]) -> bool:
    """Tell whether some views together hold more than their memory, as its chunks never do."""
    views = collections.defaultdict(list)
    for each in {id(t): t for t in outputs if torch.is_tensor(t) and seals.is_plain(t)}.values():
        views[each.untyped_storage()].append(each.nbytes)
    return any(len(sizes) > 1 and sum(sizes) > memory.nbytes() for memory, sizes in views.items())


def _copies(inputs: list[Any]) -> list[Any]:
    return [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in inputs]
