"""Notices a write to a tensor without reading it.

A tensor's version misses writes through `.data`, which is how adapters are merged. So its storage
is marked as copy-on-write, with no second owner. PyTorch drops that mark at the first write through
any alias, and copies nothing.
"""

import contextlib
import functools
import hashlib
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

is_marked = getattr(torch._C, "_is_cow_tensor", lambda _: False)


class Seal:
    """Holds from one marking of a storage to its next."""

    def __init__(self) -> None:
        self.renewed = False
        self.digests: dict[tuple[Any, ...], str] = {}  # By view.


_seals: weakref.WeakKeyDictionary[Any, Seal] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def is_plain(tensor: torch.Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    plain_class = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain_class and not odd and tensor.layout is torch.strided


@functools.cache
def _marks_work(device: torch.device) -> bool:
    with contextlib.suppress(RuntimeError, AttributeError):
        torch._lazy_clone(trial := torch.zeros(2, device=device))
        marked = is_marked(trial)
        trial.data[1:].add_(1)
        return marked and not is_marked(trial)
    return False


def seal_of(tensor: torch.Tensor) -> Seal | None:
    """There is none for memory that NumPy, a file or another process shares."""
    storage = tensor.untyped_storage()
    with _lock:
        if (seal := _seals.get(storage)) and is_marked(tensor):
            return seal
        if seal:
            seal.renewed = True
            del _seals[storage]
        if not storage.resizable() or not _marks_work(tensor.device):
            return None
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())
        return _seals.setdefault(storage, Seal()) if is_marked(tensor) else None


def unseal(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in filter(is_marked, tensors):
        tensor.untyped_storage().data_ptr()  # This asks for the right to write.


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
    return alike and torch.equal(as_bytes(one), as_bytes(other))


def digest(tensor: torch.Tensor) -> str:
    """Hash the type, shape and values. While the seal holds, that is done once."""
    known = seal.digests if (seal := seal_of(tensor)) else {}
    view = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    if view not in known:
        values = hashlib.sha256(as_bytes(tensor).to("cpu", copy=True).numpy()).hexdigest()
        known[view] = f"{view[:2]} {values}"
    return known[view]
