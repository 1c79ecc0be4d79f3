"""Inverses and solutions of small matrices, by Gauss-Jordan elimination with partial pivoting."""

import functools
from typing import Any

import torch

from trtsmith.frontends.frameworks.torch.substitutes import Function, kept_wide

DESCRIPTION = (
    "Small matrices are inverted or solved by elimination, in FP32. A singular one gives "
    "values that are not finite, where PyTorch raises an error."
)
LARGEST = 16  # Rows. Each takes some twenty nodes.


def _eliminated(matrix: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return X, where `matrix @ X == right`. The leading axes broadcast."""
    if (size := int(matrix.shape[-1])) > LARGEST:
        raise ValueError(f"A matrix of {size} rows is inverted, and the limit is {LARGEST}")
    return kept_wide(functools.partial(_steps, size), matrix, right)


def _steps(size: int, matrix: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(size, device=matrix.device)[:, None]
    zeros = torch.zeros_like(matrix[..., :1]) + torch.zeros_like(right[..., :1])
    both = torch.cat([matrix + zeros, right + zeros], -1)
    for step in range(size):
        candidates = torch.where(rows >= step, both[..., :1].abs(), -1.0)
        is_pivot = rows == candidates.argmax(-2, keepdim=True)
        pivot = torch.where(is_pivot, both, 0.0).sum(-2, keepdim=True)
        scaled = pivot[..., 1:] / pivot[..., :1]
        both = torch.where(is_pivot, both[..., step : step + 1, :], both)
        both = torch.where(rows == step, scaled, both[..., 1:] - both[..., :1] * scaled)
    return both


def _inverse(A: Any = None, *, input: Any = None) -> torch.Tensor:
    matrix = input if A is None else A
    rows = torch.arange(int(matrix.shape[-1]), device=matrix.device)
    return _eliminated(matrix, (rows[:, None] == rows).to(matrix.dtype))


def _inverse_and_status(A: torch.Tensor, *, check_errors: bool = False) -> Any:
    inverse = _inverse(A)
    singular = (~inverse.isfinite()).flatten(-2).any(-1)
    return torch.return_types.linalg_inv_ex((inverse, singular.int()))


def _solve(A: torch.Tensor, B: torch.Tensor, *, left: bool = True) -> torch.Tensor:
    if not left:
        return _eliminated(A.transpose(-1, -2), B.transpose(-1, -2)).transpose(-1, -2)
    if B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1]):
        return _eliminated(A, B[..., None])[..., 0]
    return _eliminated(A, B)


FORMS: dict[str, Function] = {
    "aten::inverse": _inverse,
    "aten::linalg_inv": _inverse,
    "aten::linalg_inv_ex": _inverse_and_status,
    "aten::linalg_solve": _solve,
}
