"""What is known of one module, as the search goes on."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from trtsmith.inplace.engines import PartEngine
from trtsmith.inplace.guards.inventory import Inventory
from trtsmith.inplace.replacing import is_compiled
from trtsmith.inplace.sites import Site, Variant


@dataclass(eq=False)
class Candidate:
    site: Site
    is_root: bool = False
    calls: int = 0
    seconds: float = 0.0  # Of all its calls in one run, in PyTorch.
    variants: list[Variant] = field(default_factory=list)
    refusal: str = ""  # Why it stays in PyTorch.
    precision: str = ""  # The one that its engines were asked for.
    engines: list[PartEngine] = field(default_factory=list)
    remark: str = ""  # Why it is in FP32.
    speedup: float | None = None

    def refuse(self, why: str) -> None:
        self.refusal = why
        self.close()

    def close(self) -> None:
        while self.engines:
            self.engines.pop().close()


def roots_of(inventory: Inventory) -> Iterator[Candidate]:
    """Yield the target if it is a module, and each module that it holds and that is no layer."""
    modules = inventory.modules
    layers = {id(child) for each in modules.values() for child in each.children()}
    for name, module in modules.items():
        if module is inventory.root or id(module) not in layers:
            yield from _callable(name, module, is_root=True)


def children_of(parent: Candidate) -> Iterator[Candidate]:
    if not is_compiled(parent.site.module):
        yield from _below(parent.site.name, parent.site.module)


def _below(name: str, module: torch.nn.Module) -> Iterator[Candidate]:
    for key, child in module.named_children():
        yield from _callable(f"{name}.{key}" if name else key, child)


def _callable(name: str, module: torch.nn.Module, is_root: bool = False) -> Iterator[Candidate]:
    """A list or a dict of modules gives its members."""
    has_forward = is_compiled(module) or type(module).forward is not torch.nn.Module.forward
    if has_forward or "forward" in vars(module):
        yield Candidate(Site(name, module), is_root)
    else:
        yield from _below(name, module)
