"""The decisions that a PyTorch export bakes in, which running it on a few inputs would not show."""

import contextlib
import itertools
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.weak import WeakTensorKeyDictionary

from trtsmith.errors import BuildError
from trtsmith.frontends.frameworks.adapter import Bounds

_ADVICE = {  # For each way in which data leaves a trace.
    "__bool__": "Use torch.where or torch.cond, or give the module as torch.jit.script makes it.",
    **dict.fromkeys(
        ("__float__", "__index__", "__int__", "item", "tolist"),
        "Keep the value in a tensor, or move that step out of the model.",
    ),
    **dict.fromkeys(
        ("__array__", "__dlpack__", "numpy"),
        "No graph can call NumPy, SciPy or OpenCV. Write that step in PyTorch's operations, or "
        "move it out of the model.",
    ),
}
_DISPATCH = {"__torch_function__", "handle_torch_function", *_ADVICE}
_SIZES = {"__get__", "__len__", "numel", "size", "_shape_as_tensor"}
_MOST_SIZES, _MOST_PAIRED, _MOST_DOUBTS, _MOST_BRANCHES = 4096, 64, 6, 4

_Shapes = tuple[tuple[int, ...], ...]


class NoBranchOnData(torch.overrides.TorchFunctionMode):
    """Refuses a branch on the data, of which the tracer would keep only one side."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._from_data = WeakTensorKeyDictionary(dict.fromkeys(inputs))

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        touched = any(tensor in self._from_data for tensor in _tensors((args, kwargs)))
        if touched and name in _ADVICE:
            frames = reversed(traceback.extract_stack()[:-1])
            line = next(frame for frame in frames if frame.name not in _DISPATCH)
            raise BuildError(
                f"At {line.filename}:{line.lineno}, Python reads a value that depends on the data, "
                f"and a trace would keep only the example's. {_ADVICE[name]}"
            )
        result = function(*args, **kwargs or {})
        is_size = name in _SIZES and not (name == "__get__" and isinstance(result, torch.Tensor))
        if touched and not is_size:
            self._from_data.update(dict.fromkeys(_tensors(result)))
        return result


def _tensors(value: Any) -> list[torch.Tensor]:
    return [part for part in _pytree.tree_leaves(value) if isinstance(part, torch.Tensor)]


def is_pinned(exported: Any, axes: Iterable[Sequence[int | None]]) -> bool:
    """Tell whether the code has fixed an axis that was to vary."""
    shapes = zip(_input_shapes(exported), axes, strict=True)
    return any(
        wanted is None and str(size).isdecimal()
        for pair in shapes
        for size, wanted in zip(*pair, strict=True)
    )


def doubtful_shapes(
    exported: Any, bounds: Bounds, capture_at: Callable[[_Shapes], Any]
) -> list[_Shapes]:
    """Find input shapes within the bounds that break an assumption of `torch.export`.

    Where that is a branch of the model's own, the side that was not traced may hold more of them.
    """
    found = _doubts(exported, bounds)
    branches = [shapes for shapes, is_branch in found.items() if is_branch]
    for shapes in itertools.islice(branches, _MOST_BRANCHES):  # The list grows meanwhile.
        with contextlib.suppress(Exception):  # The model need not take that size.
            new = {k: v for k, v in _doubts(capture_at(shapes), bounds).items() if k not in found}
            found |= new
            branches += (each for each, is_branch in new.items() if is_branch)
    return list(found)


def _input_shapes(exported: Any) -> list[Any]:
    traced = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    return [traced[name].shape for name in exported.graph_signature.user_inputs]


def _doubts(exported: Any, bounds: Bounds) -> dict[_Shapes, bool]:
    """Return the shapes, each with whether it takes another branch in the model's own code."""
    shapes = _input_shapes(exported)
    symbolic = [size.node for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    if not symbolic:
        return {}
    usual = {node.expr: node.hint for node in symbolic if node.expr.is_Symbol}
    sizes = {
        size.node.expr: range(low, high + 1, 1 + (high - low) // _MOST_SIZES)
        for shape, limits in zip(shapes, bounds, strict=True)
        for size, (low, high) in zip(shape, limits, strict=True)
        if isinstance(size, torch.SymInt) and size.node.expr in usual
    }
    found = dict[_Shapes, bool]()
    for breach, is_branch in _breaches(symbolic[0].shape_env, sizes, usual):
        at = usual | breach
        key = tuple(
            tuple(n if type(n) is int else int(n.node.expr.xreplace(at)) for n in s) for s in shapes
        )
        found[key] = found.get(key, False) or is_branch
    return dict(itertools.islice(found.items(), _MOST_DOUBTS))


def _breaches(
    environment: Any, sizes: dict[Any, range], usual: dict[Any, int]
) -> Iterator[tuple[dict[Any, int], bool]]:
    """Yield a size at which each assumption fails, for each axis in it.

    That is the first at which the code still gets so far, or else the first of all.
    """
    assumed = [guard.expr for guard in environment.guards]
    assumed += [
        each.expr for listed in environment.deferred_runtime_asserts.values() for each in listed
    ]
    own = {environment.replace(each.expr) for each in environment.guards if _is_the_models(each)}
    before: dict[Any, list[Callable[[int], bool]]] = {symbol: [] for symbol in usual}
    for expression in dict.fromkeys(map(environment.replace, assumed)):
        if not expression.free_symbols <= usual.keys():
            continue
        for symbol in sorted(expression.free_symbols, key=str):
            for beside in _others(expression, symbol, sizes):
                fixed = {s: n for s, n in (usual | beside).items() if s != symbol}
                holds = _as_function(expression.xreplace(fixed), symbol)
                broken = [n for n in sizes[symbol] if n > 1 and not holds(n)]
                reached = (n for n in broken if all(each(n) for each in before[symbol]))
                size = next(itertools.chain(reached, broken), None)
                before[symbol] += [holds] if expression in own and not beside else []
                if size is not None:
                    yield {symbol: size} | beside, expression in own
                    break


def _is_the_models(guard: Any) -> bool:
    """Tell an `if` on a size from what one of PyTorch's operators has assumed."""
    file = getattr(guard.sloc.framework_loc, "filename", None)
    return file is not None and not Path(file).is_relative_to(Path(torch.__file__).parent)


def _others(expression: Any, symbol: Any, sizes: dict[Any, range]) -> Iterator[dict[Any, int]]:
    """Leave the other axes as traced. A fraction of two sizes may round amiss at any pair."""
    yield {}
    for other in expression.free_symbols - {symbol} if "TruncToInt" in str(expression) else ():
        yield from (
            {other: n} for n in sizes[other][:: 1 + len(sizes[other]) // _MOST_PAIRED] if n > 1
        )


def _as_function(expression: Any, symbol: Any) -> Callable[[int], bool]:
    """Compile an assumption as PyTorch compiles its guards. SymPy takes far longer for a size."""
    try:
        from torch.utils._sympy.printers import PythonPrinter  # It is private, and may move.

        text = PythonPrinter().doprint(
            expression.xreplace({symbol: type(symbol)("n", **symbol.assumptions0)})
        )
        compiled = eval(f"lambda n: {text}", {"math": math, "torch": torch})
    except Exception:
        return lambda size: _holds(expression, symbol, size)

    def holds(size: int) -> bool:
        try:
            return bool(compiled(size))
        except Exception:  # Such as a function that only SymPy knows.
            return _holds(expression, symbol, size)

    return holds


def _holds(expression: Any, symbol: Any, size: int) -> bool:
    try:
        return bool(expression.xreplace({symbol: size}))
    except (AssertionError, ZeroDivisionError, TypeError, ValueError):
        return False


def refuse_training(graph: Any) -> None:
    # A TorchScript trace holds the mode that it was made in as a constant.
    for kind, flag, effect in (("aten::batch_norm", 5, 3), ("aten::dropout", 2, 1)):
        for node in graph.findAllNodes(kind):
            operand = node.inputsAt(effect)
            if node.inputsAt(flag).toIValue() and (
                operand.toIValue() or operand.type().kind() == "TensorType"
            ):
                raise ValueError("it was traced in training mode. Call eval() before the trace")
