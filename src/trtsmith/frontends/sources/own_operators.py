"""A source whose own operators are replaced, in its graph, by the functions that the user gave."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import ModelOptions
from trtsmith.formats.options.kinds import spell_function
from trtsmith.frontends.sources import node_function
from trtsmith.frontends.sources.equivalents import files_named, read_equivalents
from trtsmith.frontends.sources.node_function import NodeFunction, Operands
from trtsmith.frontends.sources.source import Source, SourceGraph
from trtsmith.frontends.sources.views import View
from trtsmith.graph.edit import Editor
from trtsmith.graph.inlining import OnnxFunction, splice
from trtsmith.graph.passes import Change, Edit
from trtsmith.graph.tidy import infer_types, raise_opset, tidy
from trtsmith.runtime.onnxruntime.interleaved import InterleavedRunner
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.runtime.onnxruntime.sessions import Unrunnable, users_graph
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.noise import Noise

NAME = "own-operator"


class WithOwnOperators(View):
    """Its runner runs the real operators where it can, and else the functions themselves."""

    def __init__(self, inner: Source, spec: ModelOptions, stack: contextlib.ExitStack) -> None:
        given = spec.operators or {}
        super().__init__(inner, inner.inputs, {n: spell_function(f) for n, f in given.items()})
        self.operators, self.files = list(given), [*inner.files, *files_named(given)]
        self._equivalents, self._python, self._stack = read_equivalents(given), spec.python, stack
        self._hosted: dict[str, NodeFunction] = {}
        self._unchecked: dict[str, str] = {}

    def inner_inputs(self, inputs: Arrays) -> Arrays:
        return inputs

    def unchecked_operators(self) -> dict[str, str]:
        return self.inner.unchecked_operators() | self._unchecked

    def runner(self) -> Runner:
        try:
            return self.inner.runner()
        except Unrunnable:
            if self.model is None or not (nodes := _matches(_flat(self.model, ()), self.operators)):
                raise
        unknown = [name for node, name in nodes.items() if not _is_known(node)]
        names = dict.fromkeys(unknown or nodes.values())
        self._unchecked = dict.fromkeys(names, "ONNX Runtime does not have it.")
        model, left = self._with_onnx_functions(self.model, names)
        if left:
            return InterleavedRunner(model, list(left), functools.partial(self._run, left))
        with users_graph():
            return OnnxRunner(model, literal=True)

    def export(self, profiles: Sequence[Profile], exporter: str | None) -> SourceGraph:
        graph = self.inner.export(profiles, exporter)
        names = [name for name in self.operators if name not in graph.replaced]
        found = _matches(_flat(graph.model, names), names).values()
        model = graph.model
        if found:
            model, left = self._with_onnx_functions(model, set(found), profiles)
            self._inline_torch_functions(model, left, profiles)
        replaced = tuple(dict.fromkeys([*graph.replaced, *found]))
        made = (Change(NAME, (f"{n} became the function that you gave for it.",)) for n in replaced)
        return replace(graph, replaced=replaced).after(Edit(model, tuple(made)))

    def _with_onnx_functions(
        self, source: ir.Model, names: Collection[str], profiles: Sequence[Profile] = ()
    ) -> tuple[ir.Model, dict[ir.Node, str]]:
        """Inline those. Also return the nodes that are left for PyTorch functions."""
        model, given = (
            tidy(_flat(source, names), profiles),
            {n: self._equivalents[n] for n in names},
        )
        exported = (
            node_function.OPSET if profiles else 0
        )  # The reference keeps its opset if it can.
        opset = max(getattr(each, "opset", exported) for each in given.values())
        model.opset_imports.setdefault("", opset or node_function.OPSET)
        raise_opset(model, opset, "The function that --operator names")
        editor, left = Editor(model), {}
        for node, name in _matches(model, names).items():
            if isinstance(function := given[name], OnnxFunction):
                splice(model, node, function.for_node(node), editor)
            elif node.graph is model.graph:
                left[node] = name
            else:
                raise InputError(
                    f"Node {node.name!r} ({name}) is inside a branch or a loop, where a PyTorch "
                    "function cannot be run. Give --operator an ONNX function for it."
                )
        return model, left

    def _inline_torch_functions(
        self, model: ir.Model, nodes: Mapping[ir.Node, str], profiles: Sequence[Profile]
    ) -> None:
        """Export each with the values that its node gets in one run."""
        if not nodes:
            return
        examples: dict[ir.Node, Operands] = {}

        def note(node: ir.Node, operands: Operands) -> Any:
            return self._run(nodes, node, examples.setdefault(node, operands))

        shapes = {  # Exporters fix an axis of size 1.
            name: tuple(max(axis.opt, min(2, axis.max)) for axis in axes)
            for name, axes in profiles[0].items()
        }
        with InterleavedRunner(model, list(nodes), note) as runner:
            runner(Noise(runner.inputs, model).draw(shapes))
        editor = Editor(model)
        for node, name in nodes.items():
            infer_types(model)
            splice(model, node, self._function(name).export(node, examples[node]), editor)

    def _run(self, names: Mapping[ir.Node, str], node: ir.Node, operands: Operands) -> Any:
        return self._function(names[node]).run(node, operands)

    def _function(self, name: str) -> NodeFunction:
        if name not in self._hosted:
            given = self._equivalents[name]
            assert not isinstance(given, OnnxFunction)
            self._hosted[name] = NodeFunction(given, self._python, self._stack)
        return self._hosted[name]


def _name_for(domain: str, operator: str, names: Collection[str]) -> str | None:
    return next((name for name in (f"{domain}::{operator}", operator) if name in names), None)


def _matches(model: ir.Model, names: Collection[str]) -> dict[ir.Node, str]:
    named = (
        (node, _name_for(node.domain, node.op_type, names)) for node in model.graph.all_nodes()
    )
    return {node: name for node, name in named if name}


def _flat(source: ir.Model, names: Collection[str]) -> ir.Model:
    """Inline the model's own functions, but for those that the user replaces."""
    model = source.clone()
    for key in [key for key in model.functions if _name_for(*key[:2], names)]:
        del model.functions[key]
    common.InlinePass()(model)
    for node in _matches(model, names):
        if not node.domain and not _is_known(node):  # No opset could be raised past it.
            node.domain, model.opset_imports["own"] = "own", 1
    return model


def _is_known(node: ir.Node) -> bool:
    return node.domain == "com.microsoft" or onnx.defs.has(node.op_type, node.domain)
