"""Executes real plans without a GPU: their graphs run on the emulation, with a pattern spoilt."""

import contextlib
import dataclasses

import numpy as np
from prepared import prepare

from trtsmith.compile.builder import Builder
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.records import Types
from trtsmith.graph.edit import Editor
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.driver import Driver
from trtsmith.optimize.search import EngineSearch
from trtsmith.runtime.onnxruntime.runner import OnnxRunner


def feeder(node):
    """The operator that feeds a node. Like TensorRT, this sees through casts."""
    node = node.inputs[0].producer()
    if node and node.op_type == "Cast":
        return feeder(node)
    return node and node.op_type


def fused(first, second):
    return lambda node: node.op_type == second and feeder(node) == first


def spoil(graph, wrong, factor):
    editor = Editor(graph := graph.clone())
    for node in list(filter(wrong, graph.graph)):
        scale = np.array(factor, node.inputs[0].dtype.numpy())
        node.replace_input_with(0, editor.before(node, "Mul", node.inputs[0], scale))
    return graph


class Spoilt(OnnxRunner):
    """Scales what the nodes that are `wrong` read, in calls with at least `rows` samples."""

    is_engine = True

    def __init__(self, graph, wrong, factor=-2.0, rows=2):
        self._right, self._rows = OnnxRunner(graph, literal=True), rows
        super().__init__(spoil(graph, wrong, factor), literal=True)

    def __call__(self, inputs):
        if len(next(iter(inputs.values()))) < self._rows:
            return self._right(inputs)
        return super().__call__(inputs)


class Made:
    """A build's driver, with short ways to ask it for one engine."""

    def __init__(self, compiler, output):
        self.compiler, self.model, self.spec = compiler, compiler.model, compiler.spec
        self.driver = Driver(self.model, self.spec, compiler)
        self.search = EngineSearch(self.driver, output)

    def compile(self, precision, **types):
        """Return what comes of these types, once all that leaves them as they are has been tried."""
        start = self.search.recipe_of(Types(precision, **types))
        return self.driver.search(start, self.search.menders)

    def notes(self, outcome):
        return [note for each in self.search.menders for note in each.notes(outcome.recipe)]


@contextlib.contextmanager
def compiler(source, execute, output=None, **options):
    usual = {"targets": "sm86", "batch": "1:2:3", "cache": False}  # Each test has its own faults.
    model, _, spec = prepare(source, **usual | options)
    with Builder(spec.part(BuilderSettings), None) as builder:
        yield Made(Compiler(builder, model, spec, execute), output)


def with_rule(monkeypatch, passes, name, rule):
    """Give a pass another rule."""
    monkeypatch.setitem(passes, name, dataclasses.replace(passes[name], rule=rule))
