"""A default build's whole GPU path. Plans are really built, and the stand-in runs their graphs."""

import contextlib
import itertools
import json
import zipfile
from pathlib import Path

import models
import numpy as np
import onnx_ir as ir
import pictured
import pytest
import stand_in_tensorrt
import texts
from models import random
from PIL import Image
from rich.console import Console
from spoiling import fused, spoil

import trtsmith
from trtsmith.cli.views import show_build
from trtsmith.compile.builder import Builder
from trtsmith.graph.describe import precision_of
from trtsmith.graph.io import serialise
from trtsmith.optimize.speed import tuning
from trtsmith.optimize.speed.clock import Clock
from trtsmith.runtime import bounded, cuda, isolated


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


def test_the_rival_that_was_built_meanwhile_is_not_built_again(plans, monkeypatch):
    @contextlib.contextmanager
    def beforehand(work):  # The stand-in's processes cannot work at once.
        work()
        early.extend(plans)
        yield

    early = []
    monkeypatch.setattr(tuning, "meanwhile", beforehand)
    monkeypatch.setattr(tuning, "room_for_builders", lambda graph: 16)
    result = trtsmith.build(models.residual_cnn(), "m.engine", batch="1:2:2", jobs=1)
    assert [(trial.option, trial.device_ms > 0) for trial in result.trials] == [
        ("no rewrites", True)
    ]
    assert len(early) == 2 and [graph for graph in plans if graph is early[0]] == early


def source_of(kind):
    if kind == "a module":
        return pytest.importorskip("torch").nn.Linear(8, 8), {"shapes": {"input": "1:3:4,8"}}
    text = "(float[{0},8] x) => (float[{0},8] y) {{ y = MatMul(x, w) }}"
    return models.save(text.format(2 if kind == "traced" else "N"), w=random(8, 8)), {
        "batch": "1:3:4"
    }


@pytest.mark.parametrize(
    ("kind", "ran_on", "calls"),
    [
        ("a graph", "ONNX Runtime", 1),
        ("traced", "ONNX Runtime", 2),
        pytest.param("a module", "PyTorch", 1, marks=pytest.mark.frameworks),
    ],
)
def test_a_build_ends_with_the_engines_time_beside_its_sources(
    plans, monkeypatch, kind, ran_on, calls
):
    def once(ms):
        return lambda call: (call(), ms)[1]

    monkeypatch.setattr(isolated, "brief_ms", once(0.5))
    for module in ("sources.onnx_file", "frameworks.adapter"):
        monkeypatch.setattr(f"trtsmith.frontends.{module}.brief_ms", once(3.0))
    source, options = source_of(kind)
    result = trtsmith.build(source, "m.engine", jobs=1, device=0, **options)
    speed = result.speed
    assert (speed.engine_ms, speed.source_ms, *speed.shapes.values()) == (0.5, 3 * calls, (3, 8))
    show_build(console := Console(record=True, width=200), result, verbose=False)
    words = f"A call on 3x8 takes 0.5 ms, against {3 * calls} ms for the source ({ran_on}"
    assert words in console.export_text()
    assert trtsmith.build(source, "m.engine", jobs=1, layer_seconds=0, **options).speed is None


def test_a_source_that_cannot_be_timed_costs_no_engine(plans, monkeypatch):
    def refuse(*_, **__):
        raise trtsmith.UnavailableError("The GPU has no room.")

    monkeypatch.setattr("trtsmith.frontends.sources.onnx_file.for_speed", refuse)
    result = trtsmith.build(source_of("a graph")[0], "m.engine", batch=2, jobs=1)
    assert result.speed is None and result.path.exists()
    assert "not timed beside its source. The GPU has no room." in result.notes[-1]


def test_an_interrupt_of_the_timing_costs_no_engine(plans, monkeypatch, tmp_path):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("trtsmith.frontends.sources.onnx_file.for_speed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trtsmith.build(source_of("a graph")[0], tmp_path / "m.engine", batch=2, jobs=1)
    assert (tmp_path / "m.engine").exists()


# The kernels that travel with an engine.


@pytest.fixture
def compiled_elsewhere(stand_in, monkeypatch, tmp_path):
    """Run on a machine that has no cache. Return the answers, and how often it compiled."""
    machines = itertools.count()

    def run(engine, data):
        monkeypatch.setenv("TRTSMITH_CACHE", str(tmp_path / f"machine-{next(machines)}"))
        before = stand_in.calls["compile"]
        return list(trtsmith.stream(engine, data)), stand_in.calls["compile"] - before

    return run


def test_a_first_run_on_texts_compiles_nothing(plans, stand_in, compiled_elsewhere):
    stand_in.compiles_for_contexts = True
    shapes = [{"input_ids": "1:2:4,1:32:64"}, {"input_ids": "1:8:8,1:32:32"}]
    trtsmith.build(texts.counter(longest=64), "m.engine", shapes=shapes, jobs=1)
    for counts in ([60, *[30] * 15, *[3] * 20], [*[30] * 5, *[3] * 5]):  # A long job, and a short.
        Path("d.txt").write_text("\n".join("b " * count for count in counts))
        found, compiled = compiled_elsewhere("m.engine", "d.txt")
        assert ([each["tokens"] for each in found], compiled) == (counts, 0)
    Path("m.engine.kernels").unlink()
    assert compiled_elsewhere("m.engine", "d.txt")[1] == 3  # Two shapes, and what a context needs.


@pytest.fixture
def photos(plans):
    """Build an engine with no exact profiles. Its batches for these are of 2 and of 1."""
    Path("photos").mkdir()
    for shade in range(3):
        Image.new("RGB", (8, 8), (shade, 0, 0)).save(f"photos/{shade}.png")
    source = models.save("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Neg(x) }")
    options = dict(shapes={"x": "1:2:4,3,4:8:16,4:8:16"}, precision="fp32", exact_budget=0, jobs=1)
    trtsmith.build(source, "m.engine", **options)
    return ["photos", "photos/0.png"]


def test_kernels_go_into_a_package_and_a_build_for_other_gpus_removes_them(
    photos, compiled_elsewhere
):
    assert compiled_elsewhere("m.engine", photos)[1] == 0
    packaged = trtsmith.package("m.engine", "repository").path / "model.engine"
    assert compiled_elsewhere(packaged, photos)[1] == 0
    trtsmith.build("model.onnx", "m.engine", shapes={"x": "1,3,8,8"}, targets="sm75", jobs=1)
    assert not Path("m.engine.kernels").exists()


def with_index(**changes):
    def change(file):
        with zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members["kernels.json"] = json.dumps(json.loads(members["kernels.json"]) | changes)
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return change


def with_a_changed_kernel(file):
    with_index()(file)  # Its members are now stored as they are.
    file.write_bytes(file.read_bytes().replace(b"(2, 3, 8, 8)", b"(2, 3, 8, 9)"))


def test_damaged_or_foreign_kernels_are_passed_over_aloud(photos, compiled_elsewhere, caplog):
    file, expected = Path("m.engine.kernels"), compiled_elsewhere("m.engine", photos)[0]
    whole = file.read_bytes()
    for spoiled, words in [
        (with_index(plan_sha256="0" * 64), "belongs to another build"),
        (with_index(gpu="Another GPU"), "is for Another GPU"),
        (with_index(tensorrt="0.1"), "with TensorRT-RTX 0.1"),
        (with_index(format_version=2), "Upgrade trtsmith"),
        (with_index(gpu=None), "may be damaged"),
        (with_a_changed_kernel, "may be damaged: Bad CRC"),
        (lambda _: file.write_bytes(whole[:-30]), "may be damaged"),
    ]:
        file.write_bytes(whole)
        spoiled(file)
        caplog.clear()
        found, compiled = compiled_elsewhere("m.engine", photos)
        assert compiled == 2 and caplog.text.count(words) == 1
        assert ("may be damaged" in caplog.text) == ("damaged" in words)
        assert all(np.array_equal(a["y"], b["y"]) for a, b in zip(found, expected, strict=True))


# Whether quantizing pays.


def int8_build(monkeypatch, ms, **options):
    def scripted(self, compiler, engine, runs):
        return [[ms(precision_of(engine.graph)) / 1e3] * runs]

    monkeypatch.setattr(Clock, "device_seconds", scripted)
    options |= dict(batch=16, data=random(64, 16), precision="int8", jobs=1)
    result = trtsmith.build(models.mlp(), "m.engine", **options)
    assert result.precision == "int8" and result.verification.engine_executed
    return result, [note for note in result.notes if "than fp16" in note]


@pytest.mark.parametrize(
    ("int8_ms", "said"),
    [
        (0.5, []),
        (1, ["On this GPU, int8 is no faster than fp16: 1 ms against 1 ms"]),
        (1.5, ["On this GPU, int8 is slower than fp16: 1.5 ms against 1 ms"]),
    ],
)
def test_an_int8_build_says_when_it_does_not_beat_fp16(plans, monkeypatch, int8_ms, said):
    result, notes = int8_build(monkeypatch, {"int8": int8_ms, "fp16": 1}.get)
    assert [note.partition(". ")[0] for note in notes] == said
    assert [(t.option, t.kept, t.device_ms) for t in result.trials] == [
        ("fp16, for comparison", False, pytest.approx(1))
    ]


def test_a_comparison_that_fails_is_named_and_costs_no_engine(plans, monkeypatch):
    def ms(precision):
        if precision == "fp16":
            raise trtsmith.UnavailableError("The GPU is out of memory.")
        return 1

    (note,) = int8_build(monkeypatch, ms)[1]
    assert "not known" in note and "out of memory" in note
    assert int8_build(monkeypatch, ms, layer_seconds=0)[1] == []


# The bounded plan of an engine that decodes boxes.


@pytest.fixture(params=["stand-in", pytest.param("GPU", marks=pytest.mark.gpu)])
def detector(request):
    if request.param == "stand-in":
        request.getfixturevalue("plans")

    def build(*frames):
        return trtsmith.build(
            pictured.passing_on("N,7,400"), "m.engine", batch="1:1:2", precision="fp32", jobs=1,
            decode="boxes", box_layout="yolov8", data=np.concatenate(frames),
        )  # fmt: skip

    return build


def frame(count, step):
    """So many boxes of 40 pixels in a row, the best on the left."""
    rows = np.zeros((1, 7, 400), np.float32)
    rows[0, :4] = [20 + step * np.arange(400), *np.full((3, 400), [[20], [40], [40]])]
    rows[0, 4, :count] = np.linspace(0.99, 0.3, count)
    return rows


def test_usual_frames_run_with_no_loop_and_crowded_ones_stay_exact(detector):
    detector(frame(200, 50), frame(3, 50))
    with trtsmith.load("m.engine") as engine:
        assert list(engine(frame(200, 50))["count"]) == [200] and not engine._workers[0].met
        assert list(engine(frame(290, 50))["count"]) == [290] and engine._workers[0].met
        for _ in range(20):  # Each box of a chain strikes out the next.
            found = engine(np.concatenate([frame(5, 50), frame(400, 4)]))
            assert list(found) == [each.name for each in engine.outputs]
            assert list(found["count"]) == [5, 200]
            np.testing.assert_allclose(found["boxes"][1, :200, 0], 8 * np.arange(200), atol=1e-3)
    assert trtsmith.verify("model.onnx", "m.engine", data=frame(9, 50)).passed
    trtsmith.package("m.engine", "served")
    assert len(list(Path("served").rglob("*.bounded"))) == 1


def test_a_bounded_plan_is_its_builds_own_and_may_be_deleted(detector):
    detector(frame(200, 50), frame(3, 50))
    (file := Path("m.engine.bounded")).write_bytes(Path("m.engine").read_bytes())
    for job in (trtsmith.load, trtsmith.verify):
        with pytest.raises(trtsmith.InputError, match=r"m\.engine\.bounded' is damaged or of"):
            job("m.engine")
    file.rename("kept")
    with trtsmith.load("m.engine") as engine:
        assert list(engine(frame(7, 50))["count"]) == [7]
    Path("kept").rename(file)
    detector(frame(290, 50), frame(400, 4))  # Such samples could not check one.
    assert not list(Path().glob("*bounded*"))


@pytest.mark.parametrize("detector", ["stand-in"], indirect=True)
def test_an_engine_loads_where_its_bounded_plan_does_not_fit(detector, monkeypatch, caplog):
    detector(frame(200, 50), frame(3, 50))

    def too_large(*_):
        raise cuda.out_of_memory()

    monkeypatch.setattr(bounded, "Engine", too_large)
    with trtsmith.load("m.engine") as engine:
        assert list(engine(frame(7, 50))["count"]) == [7]
    assert "without its bounded plan" in caplog.text
