"""A default build's whole GPU path. Plans are really built, and the stand-in runs their graphs."""

import contextlib
import json
from pathlib import Path

import models
import onnx_ir as ir
import pytest
import stand_in_tensorrt
from models import random
from spoiling import fused, spoil

import trtsmith
from trtsmith.compile.builder import Builder
from trtsmith.graph.io import serialise
from trtsmith.optimize.speed import tuning
from trtsmith.runtime import isolated


class Process:
    """Stands for a child, which holds one engine. With one job, no two are called at once."""

    def __init__(self):
        self.held = []

    def call(self, function, *arguments):
        isolated._held = self.held
        return function(*arguments)

    def send(self, *_):
        pass

    def dismiss(self):
        pass

    def close(self):
        while self.held:
            self.call(isolated._close)


def rounds_badly(node):
    return node.op_type == "Elu" and node.inputs[0].dtype == ir.DataType.FLOAT16


@pytest.fixture
def plans(stand_in, no_child, monkeypatch):
    """List the graph of each plan. On this GPU, one fusion is wrong, and Elu in FP16 is coarse."""
    building, graphs = Builder.building, []

    @contextlib.contextmanager
    def noting(self, graph, *arguments, **settings):
        def build_and_note(profiles):
            plan = build(profiles)
            as_run = spoil(spoil(graph, fused("Add", "Tanh"), -2), rounds_badly, 1.025)
            contents = stand_in_tensorrt.Contents(serialise(as_run), list(profiles))
            stand_in_tensorrt.PLANS[plan.path.read_bytes()] = contents
            graphs.append(graph)
            return plan

        with building(self, graph, *arguments, **settings) as build:
            yield build_and_note

    monkeypatch.setattr(Builder, "building", noting)
    stand_in_tensorrt.engines_in(Process, monkeypatch)
    monkeypatch.setattr(isolated, "_held", [])
    monkeypatch.setattr(tuning, "_LEAST_OPERATIONS", 0)
    return graphs


def test_a_fault_is_avoided_a_miss_is_mended_and_the_engine_is_timed_and_replayed(plans):
    source = models.save(
        """(float[N,16,4,4] x) => (float[N,16,4,4] y) {
            c = Conv <group = 2, pads = [1, 1, 1, 1]> (x, w)  a = Add(c, x)  t = Tanh(a)  y = Elu(t)
        }""",
        w=random(16, 8, 3, 3, scale=0.1),
    )
    result = trtsmith.build(source, "m.engine", batch="1:2:2", jobs=1)
    manifest = json.loads(Path("m.engine.json").read_text())
    assert result.verification.passed and result.verification.engine_executed
    assert [(w["way"], w["nodes"]) for w in manifest["workarounds"]] == [
        ("negate-inputs", ["t_node"])
    ]
    assert list(manifest["recipe"]["wide"]) == ["y_node"]
    (trial,) = result.trials
    assert trial.option == "no rewrites" and trial.device_ms > 0
    with trtsmith.load("m.engine") as engine:
        x = random(2, 16, 4, 4, seed=9)
        assert models.error(engine(x)["y"], models.reference(source, x=x)["y"]) < 1e-2

    searched, _ = len(plans), plans.clear()
    again = trtsmith.build(source, "again.engine", recipe="m.engine.json", jobs=1)
    assert again.verification.passed and again.verification.engine_executed
    assert len(set(map(id, plans))) == 1 and searched > 4
