"""Packed sequences, which stay padded, so that no size depends on the data.

Their `data` holds every step of every row, and their `batch_sizes` carries the rows' lengths.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from trtsmith.frontends.frameworks.torch.substitutes import Function, onnx_node

DESCRIPTION = (
    "Packed sequences stay padded, and recurrent layers are told each row's length. Unless "
    "pad_packed_sequence is given a total_length, it pads to the input's length, and not to the "
    "longest row's."
)
_LENGTHS = "trtsmith_lengths"


def _within(lengths: torch.Tensor, steps: Any) -> torch.Tensor:
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


def _pack(input: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    x = input.transpose(0, 1) if batch_first else input
    batch_sizes = _within(lengths, x.shape[0]).sum(1)
    setattr(batch_sizes, _LENGTHS, lengths.to(x.device))
    return x.flatten(0, 1), batch_sizes


def _batch_size(batch_sizes: torch.Tensor, index: Any) -> Any:
    """Answer `batch_sizes[0]` from a shape."""
    if hasattr(batch_sizes, _LENGTHS) and isinstance(index, int) and index == 0:
        return getattr(batch_sizes, _LENGTHS).shape[0]
    return NotImplemented


def _padded(data: torch.Tensor, batch_sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = getattr(batch_sizes, _LENGTHS)
    return data.reshape(batch_sizes.shape[0], lengths.shape[0], *data.shape[1:]), lengths


def _unpack(
    data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, padding: float, total: Any
) -> Any:
    if not hasattr(batch_sizes, _LENGTHS):
        return NotImplemented
    x, lengths = _padded(data, batch_sizes)
    steps = torch.arange(total, device=x.device).clamp(max=x.shape[0] - 1)
    kept = _within(lengths, total)[(..., *[None] * (x.ndim - 2))]
    x = torch.where(kept, x.index_select(0, steps), torch.full_like(x[:1], padding))
    return x.transpose(0, 1) if batch_first else x, lengths


def _recur(operator: str, gates: Sequence[int], activation: str | None, *arguments: Any) -> Any:
    """Run the layers. `gates` gives, in ONNX's order, PyTorch's place for each gate's weights."""
    if not hasattr(arguments[1], _LENGTHS):
        return NotImplemented
    data, batch_sizes, state, weights, has_bias, layers, _, _, both_ways = arguments
    states, ways = state if operator == "LSTM" else [state], 1 + both_ways
    width, each = int(weights[1].shape[1]), 2 + 2 * has_bias
    if len(weights) != layers * ways * each:
        raise ValueError("An LSTM with proj_size cannot take a packed sequence in ONNX")
    settings: dict[str, Any] = {"hidden_size": width}
    settings |= {"direction": "bidirectional"} if both_ways else {}
    settings |= {"activations": [activation] * ways} if activation else {}
    settings |= {"linear_before_reset": 1} if operator == "GRU" else {}
    ordered = [torch.cat([w[i * width : (i + 1) * width] for i in gates]) for w in weights]
    (x, lengths), finals = _padded(data, batch_sizes), []
    for layer in range(layers):
        own = ordered[layer * ways * each : (layer + 1) * ways * each]
        w, r, *biases = (torch.stack(own[index::each]) for index in range(each))
        first = [whole[layer * ways : (layer + 1) * ways] for whole in states]
        shapes = [(x.shape[0], ways, x.shape[1], width), *(part.shape for part in first)]
        inputs = [x, w, r, torch.cat(biases, 1) if biases else None, lengths.int(), *first]
        y, *last = onnx_node(operator, inputs, settings, [(x.dtype, shape) for shape in shapes])
        x = y.transpose(1, 2).flatten(2)
        finals.append(last)
    return x.flatten(0, 1), *map(torch.cat, zip(*finals, strict=True))


FORMS: dict[str, Function] = {
    "aten::_pack_padded_sequence": _pack,
    "aten::_pad_packed_sequence": _unpack,
    "aten::__getitem__": _batch_size,
    "aten::lstm": functools.partial(_recur, "LSTM", (0, 3, 1, 2), None),
    "aten::gru": functools.partial(_recur, "GRU", (1, 0, 2), None),
    "aten::rnn_tanh": functools.partial(_recur, "RNN", (0,), "Tanh"),
    "aten::rnn_relu": functools.partial(_recur, "RNN", (0,), "Relu"),
}
