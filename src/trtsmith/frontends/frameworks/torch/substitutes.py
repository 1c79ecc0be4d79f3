"""Calls that are answered by other functions while a PyTorch model runs or is exported."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from trtsmith.frontends.frameworks.adapter import MARKS

Function = Callable[..., Any]


def name_of(function: Any) -> str:
    """Name an operator as `torch.ops` does, whichever way it is called."""
    packet = getattr(function, "overloadpacket", function)
    own = getattr(packet, "_qualified_op_name", None)
    return own or f"aten::{getattr(function, '__name__', '')}"


class Substituting(torch.overrides.TorchFunctionMode):
    """Calls `substitutes[name](real, ...)` for each operator. NotImplemented leaves it as it is."""

    def __init__(self, substitutes: Mapping[str, Function], used: dict[str, None]) -> None:
        super().__init__()
        self._substitutes, self._used = substitutes, used

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        compiling = torch.compiler.is_dynamo_compiling()  # As within torch.cond.
        if not compiling and (substitute := self._substitutes.get(name := name_of(function))):
            result = substitute(function, *args, **kwargs or {})
            if result is not NotImplemented:
                self._used[name] = None
                return result
        return function(*args, **kwargs or {})


def is_fixed(size: Any) -> bool:
    """Tell whether the export has one value for a size. TorchScript's tracer never says so."""
    return isinstance(size, int) or (isinstance(size, torch.SymInt) and size.node.expr.is_number)


@torch.overrides.wrap_torch_function(lambda operator, inputs, *_: inputs)
def onnx_node(
    operator: str,
    inputs: Sequence[torch.Tensor | None],
    attributes: Mapping[str, Any],
    results: Sequence[tuple[torch.dtype, Sequence[Any]]],
) -> Sequence[torch.Tensor]:
    """Put one ONNX node into the export. `results` gives each output's type and shape."""
    if not torch.jit.is_tracing():
        dtypes, shapes = zip(*results, strict=True)
        return torch.onnx.ops.symbolic_multi_out(
            operator, inputs, dict(attributes), dtypes=dtypes, shapes=shapes
        )
    device = next((tensor.device for tensor in inputs if tensor is not None), None)
    typed = {f"{name}_{_letter(value)}": value for name, value in attributes.items()}
    made: list[Any] = []

    def output(index: int, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
        class Output(torch.autograd.Function):  # One for each, as a nested one can give no tuple.
            @staticmethod
            def forward(*_: Any) -> torch.Tensor:
                return torch.zeros(shape, dtype=dtype, device=device)

            @staticmethod
            def symbolic(graph: Any, *values: Any) -> Any:
                if not made:
                    given = (_absent(graph) if value is None else value for value in values)
                    node = graph.op(operator, *given, outputs=len(results), **typed)
                    made.extend(node if len(results) > 1 else [node])
                kind = torch._C.TensorType.create_from_tensor(torch.zeros((), dtype=dtype))
                return made[index].setType(kind.with_sizes([None] * len(shape)))

        return Output.apply(*inputs)

    return [output(i, dtype, [int(n) for n in shape]) for i, (dtype, shape) in enumerate(results)]


def kept_wide(function: Function, *tensors: torch.Tensor) -> torch.Tensor:
    """Call it between marks, which keep its nodes in FP32 whatever the precision."""

    def marked(operator: str, x: torch.Tensor) -> torch.Tensor:
        return onnx_node(f"{MARKS}::{operator}", [x], {}, [(x.dtype, x.shape)])[0]

    if not (torch.jit.is_tracing() or torch.compiler.is_exporting()):
        return function(*tensors)
    return marked("End", function(*(marked("Start", each) for each in tensors)))


def _letter(attribute: Any) -> str:
    items = attribute if isinstance(attribute, list | tuple) else [attribute]
    kinds = {type(item) for item in items}
    return "s" if str in kinds else "f" if float in kinds else "i"


def _absent(graph: Any) -> Any:
    return graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
