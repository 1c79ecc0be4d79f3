"""The contract of every edit of a graph.

A pass is called with a model, which it leaves as it is, and returns an `Edit`. Most are written as
a rule for one node, or for a whole graph. A package's passes are found in its files.
"""

import abc
import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeVar

import onnx_ir as ir

from trtsmith.core.shapes import Profile
from trtsmith.formats.records import Repair
from trtsmith.graph.edit import Editor
from trtsmith.graph.form import Form
from trtsmith.graph.tidy import drop_unused

Phase = Literal["steps", "repair", "lowering", "precision", "rewrite", "workaround"]  # In order.
Replacement = ir.Value | Sequence[ir.Value | None] | bool | None
NodeRule = Callable[[ir.Node, Form], Replacement]
GraphRule = Callable[[ir.Model, "Context"], str | None]

LAST = 1000  # The `order` of a pass that may come after all others of its phase.


@dataclass(frozen=True)
class Context:
    """What a pass may know beside the graph."""

    nodes: Collection[str] | None = None  # The only ones to change. None is for any.
    profiles: Sequence[Profile] = ()
    bounds: Mapping[str, int] = field(default_factory=dict)  # By node, the room for its result.


ANYWHERE = Context()


@dataclass(frozen=True)
class Change:
    by: str  # The name of the pass.
    notes: tuple[str, ...] = ()  # Sentences for the user.
    node: str = ""  # With its operator, unless the change is to the whole graph.
    operator: str = ""


@dataclass(frozen=True)
class Edit:
    model: ir.Model  # The pass's own argument, if it changed nothing.
    changes: tuple[Change, ...] = ()

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(change.node for change in self.changes)

    @property
    def repairs(self) -> tuple[Repair, ...]:
        return tuple(Repair(change.by, " ".join(change.notes)) for change in self.changes)


@dataclass(frozen=True, kw_only=True)
class Pass(abc.ABC):
    phase: ClassVar[Phase]
    name: str  # Manifests hold it, so the edit that it names must not change.
    order: int = LAST  # Within its phase.

    @abc.abstractmethod
    def __call__(self, source: ir.Model, context: Context = ANYWHERE) -> Edit: ...


@dataclass(frozen=True, kw_only=True)
class NodePass(Pass):
    """Its rule inserts nodes with `add`, and returns what replaces the node's outputs, or None.

    A rule that changes nodes in place, through `add.editor`, returns whether it did.
    """

    rule: NodeRule

    def __call__(self, source: ir.Model, context: Context = ANYWHERE) -> Edit:
        model = source.clone()
        changes = self.edit(model, Editor(model), context.nodes)
        return Edit(model if changes else source, changes)

    def edit(
        self, model: ir.Model, editor: Editor, nodes: Collection[str] | None
    ) -> tuple[Change, ...]:
        """Change the model in place, for a caller who applies several passes to one copy."""
        opset = model.opset_imports.get("", 0)
        chosen = [node for node in model.graph if nodes is None or node.name in nodes]
        changes = tuple(filter(None, (self.at(Form(node, editor, opset)) for node in chosen)))
        drop_unused(model)
        return changes

    def at(self, add: Form) -> Change | None:
        """Apply the rule to the node of `add`."""
        node, add.notes[:] = add.node, []
        if not self.takes(add) or (result := self.rule(node, add)) is None or result is False:
            return None
        if result is not True and not self._replace(add, result):
            return None
        return Change(self.name, tuple(add.notes), str(node.name), operator_of(node))

    def takes(self, add: Form) -> bool:
        return not add.node.domain

    def _replace(self, add: Form, result: ir.Value | Sequence[ir.Value | None]) -> bool:
        if not isinstance(result, ir.Value):
            return add.replace(result)
        add.editor.replace(add.node, result)
        return True


@dataclass(frozen=True, kw_only=True)
class GraphPass(Pass):
    """Its rule changes a model in place, and says in words what it did. None is for nothing."""

    rule: GraphRule
    when: Callable[[ir.Model], bool] = lambda _: True  # A quick test, ahead of the copy.

    def __call__(self, source: ir.Model, context: Context = ANYWHERE) -> Edit:
        if self.when(source) and (words := self.rule(model := source.clone(), context)):
            return Edit(model, (Change(self.name, (words,)),))
        return Edit(source)


P = TypeVar("P", bound=Pass)


def operator_of(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def name_of(rule: Callable[..., object]) -> str:
    return rule.__name__.replace("_", "-")


def passes_in(package: str, kind: type[P]) -> dict[str, P]:
    """Find the passes that a package's files define, by name and in their order."""
    files = pkgutil.iter_modules(importlib.import_module(package).__path__)
    modules = (importlib.import_module(f"{package}.{file.name}") for file in files)
    found = (each for module in modules for each in vars(module).values() if isinstance(each, kind))
    return {each.name: each for each in sorted(found, key=lambda each: each.order)}
