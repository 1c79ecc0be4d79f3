"""Operators that TensorRT lacks, written in ones that it has. Each file holds one rule.

A rule is a module here with `OPERATORS` and `lower(node, add)`. It inserts nodes with
`add(op, *inputs, **attributes)`, and returns the values that take the place of the node's outputs,
or None if it does not apply. `Form` is what `add` is, and says what more it can do. A rule sees a
tidy graph of opset 18 or later, or of its own `OPSET`. It may list, as `SETTINGS`, the places of
the inputs that must not depend on the data. Where no rule applies, the operator's definition in
ONNX's standard is used. Modules without `OPERATORS` hold what rules share.
"""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

import onnx_ir as ir

from trtsmith.core.shapes import Profile
from trtsmith.errors import InputError
from trtsmith.graph.describe import bodies, data_behind
from trtsmith.graph.edit import Editor
from trtsmith.graph.form import Form, infer
from trtsmith.graph.tidy import raise_opset, tidy
from trtsmith.passes.lowerings import definitions
from trtsmith.passes.lowerings.costs import LargestShapes
from trtsmith.passes.lowerings.padding import without_data_sizes
from trtsmith.passes.lowerings.padding.lengths import Unpaddable
from trtsmith.passes.repairs import repaired

OPSET = 18


@dataclass(frozen=True)
class Lowered:
    node: str
    operator: str
    notes: tuple[str, ...] = ()


def operator_of(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


@functools.cache
def rules() -> dict[str, list[ModuleType]]:
    """Find each operator's rules, in the order of their files' names."""
    found: dict[str, list[ModuleType]] = {}
    for name in sorted(each.name for each in pkgutil.iter_modules(__path__)):
        module = importlib.import_module(f"{__name__}.{name}")
        for operator in getattr(module, "OPERATORS", ()):
            found.setdefault(operator, []).append(module)
    return found


def lower(
    source: ir.Model,
    names: Collection[str],
    profiles: Sequence[Profile] = (),
    bounds: Mapping[str, int] | None = None,
) -> tuple[ir.Model, list[Lowered]]:
    """Lower those of the named nodes that can be, in a tidy and repaired copy of the model."""
    model = source.clone()
    wanted = [rules().get(operator_of(n), []) for n in model.graph.all_nodes() if n.name in names]
    opset = max((getattr(rule, "OPSET", OPSET) for each in wanted for rule in each), default=OPSET)
    model.opset_imports.setdefault("", opset)
    with contextlib.suppress(InputError):  # Then no rule applies, and the nodes stay blockers.
        raise_opset(raised := model.clone(), opset, "Lowering")
        model = raised
    with contextlib.suppress(Unpaddable):  # The node in its way may be one of those lowered here.
        padded, notes = without_data_sizes(
            model, names if model.opset_imports[""] >= OPSET else (), bounds or {}
        )
        if notes:
            made = [Lowered(str(n.name), n.op_type, (note,)) for n, note in notes.items()]
            return repaired(tidy(padded, profiles), profiles)[0], made
    editor, largest, done = Editor(model), LargestShapes(source, profiles), []
    for node in list(_inner_first(model.graph)):
        if node.name in names and node.graph is not None:
            form = Form(node, editor, model.opset_imports[""], largest)
            if _apply(node, form):
                done.append(Lowered(str(node.name), operator_of(node), tuple(form.notes)))
        elif done:  # What follows an unknown operator has had no types so far.
            infer(node, model.opset_imports[""])
    if not done:
        return source, []
    return repaired(tidy(model, profiles), profiles)[0], done


def lowered_again(
    model: ir.Model,
    rounds: Sequence[Collection[str]],
    profiles: Sequence[Profile],
    bounds: Mapping[str, int],
) -> ir.Model:
    """Repeat what a build did. It needs no TensorRT."""
    for names in rounds:
        model, _ = lower(model, names, profiles, bounds)
    return model


def lacks_settings(rule: ModuleType, node: ir.Node) -> bool:
    """Tell whether the data decides an input that the rule has to know."""
    places = getattr(rule, "SETTINGS", ())
    return any(v and data_behind(v) for place, v in enumerate(node.inputs) if place in places)


def _inner_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for body in bodies(node):
            yield from _inner_first(body)
        yield node


def _apply(node: ir.Node, form: Form) -> bool:
    for rule in (*rules().get(operator_of(node), ()), definitions):
        if form.opset >= getattr(rule, "OPSET", OPSET) and not lacks_settings(rule, node):
            form.notes.clear()
            if (results := rule.lower(node, form)) is not None and form.replace(results):
                return True
    return False
