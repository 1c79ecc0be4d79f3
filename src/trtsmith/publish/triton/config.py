"""A model's `config.pbtxt`."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from google.protobuf import text_encoding

from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError

_TYPES = {
    "float16": "FP16",
    "float32": "FP32",
    "float64": "FP64",
    "bfloat16": "BF16",
    "object": "STRING",
}
_MOST_ITEMS = 256


@dataclass(frozen=True)
class Served:
    backend: str  # "tensorrt" or "python".
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch_size: int  # 0 if requests may not be joined, and then state their whole shape.
    on_gpu: bool
    profiles: Sequence[int] = (0,)  # Those that the server is to use.
    shape_inputs: Collection[str] = ()


def for_answers(on_gpu: bool) -> Served:
    """Describe a model that takes rows of a text, a pair or a file, and gives JSON for each."""
    items, answers = (
        TensorSpec("items", "object", (None, None)),
        TensorSpec("answers", "object", (None, 1)),
    )
    return Served("python", (items,), (answers,), _MOST_ITEMS, on_gpu)


def config_text(name: str, model: Served, instances: int, queue_microseconds: int) -> str:
    lines = [f"name: {_quoted(name)}", f'backend: "{model.backend}"']
    lines.append(f"max_batch_size: {model.max_batch_size}")
    for side, specs in (("input", model.inputs), ("output", model.outputs)):
        lines += (f"{side} {{ {' '.join(_fields(spec, model))} }}" for spec in specs)
    if model.max_batch_size:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {queue_microseconds} }}")
    group = f"count: {instances} kind: KIND_{'GPU' if model.on_gpu else 'CPU'}"
    if model.backend == "tensorrt" and len(model.profiles) > 1:
        group += f" profile: [{', '.join(_quoted(str(index)) for index in model.profiles)}]"
        # Each profile has a context, which would otherwise get the scratch memory of the largest.
        strategy = 'key: "execution_context_allocation_strategy"'
        lines.append(f'parameters {{ {strategy} value {{ string_value: "ON_PROFILE_CHANGE" }} }}')
    return "\n".join([*lines, f"instance_group {{ {group} }}", ""])


def _fields(spec: TensorSpec, model: Served) -> Iterator[str]:
    plain = spec.dtype == "bool" or re.fullmatch(r"u?int(8|16|32|64)", spec.dtype)
    if not (plain or spec.dtype in _TYPES) or (spec.dtype, model.backend) == ("bfloat16", "python"):
        raise InputError(
            f"{spec.name!r} is {spec.dtype}, which Triton's {model.backend} backend cannot pass. "
            "Build the model with float32 or float16 inputs and outputs."
        )
    yield f"name: {_quoted(spec.name)}"
    yield f"data_type: TYPE_{_TYPES.get(spec.dtype, spec.dtype.upper())}"
    axes = spec.shape[1:] if model.max_batch_size else spec.shape
    dims = [size if isinstance(size, int) else -1 for size in axes]
    # Triton wants at least one axis, and reshapes to none only within a batch.
    yield f"dims: {dims or [1]}"
    if model.max_batch_size and not dims:
        yield "reshape { }"
    if model.backend == "tensorrt" and spec.name in model.shape_inputs:
        yield "is_shape_tensor: true"


def _quoted(text: str) -> str:
    """Quote in protobuf's text form, with all but plain ASCII as octal bytes."""
    return f'"{text_encoding.CEscape(text.encode(), as_utf8=False)}"'
