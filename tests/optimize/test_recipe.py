"""`--recipe` gives the same graph again, searches for nothing, and trusts its file with nothing."""

import json
from pathlib import Path

import models
import numpy as np
import pytest
from models import random

import trtsmith
from trtsmith.formats.recipe_options import with_recipe
from trtsmith.optimize import calibration
from trtsmith.passes.precision.fitting import PrecisionSearch

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAME = ("recipe", "rewrites", "workarounds", "profiles", "exact_profiles", "steps", "builder",
        "tolerances", "metrics", "precision", "narrow_share", "inputs", "outputs")  # fmt: skip


def manifest(name):
    return json.loads(Path(f"{name}.engine.json").read_text())


def first(source, changes=(), **options):
    trtsmith.build(source, "a.engine", save_onnx="a.onnx", **{"targets": "sm86"} | options)
    Path("a.engine.json").write_text(json.dumps(manifest("a") | dict(changes)))


def again(source, **options):
    return trtsmith.build(source, "b.engine", recipe="a.engine.json", save_onnx="b.onnx", **options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (models.overflowing, dict(batch="1:2:4", exact_budget=0, optimization_level=2)),
        (models.overflowing, dict(batch=2, precision="auto", keep_wide="MatMul", tolerance=0.02)),
        (models.residual_cnn, dict(batch="1:2:2", fp16_io=True)),
        (models.mlp, dict(batch=2, fp32_sums=True)),
        (models.mlp, dict(batch=2, precision="int8", data="x.npy", tolerance=0.2)),
        (models.residual_cnn, dict(batch=1, frames="20,30", fit="resize", mean=0.5, std=0.25)),
    ],
)
def test_the_graph_is_the_same_and_nothing_is_searched(monkeypatch, model, options):
    np.save("x.npy", random(20, 16))
    first(source := model(), **options)
    monkeypatch.delattr(PrecisionSearch, "fit")
    monkeypatch.delattr(calibration, "measure_ranges")
    result = again(source, data=options.get("data"))
    assert result.verification.passed and result.mix.evaluations == 0 and not result.trials
    assert Path("b.onnx").read_bytes() == Path("a.onnx").read_bytes()
    assert [manifest("b")[key] for key in SAME] == [manifest("a")[key] for key in SAME]


def test_workarounds_and_the_choices_of_tuning_are_repeated(cli):
    first(source := models.mlp(), batch="1:2:2")
    node = next(n.name for n in models.onnx.load("a.onnx").graph.node if n.op_type == "Relu")
    tuned = manifest("a") | {
        "workarounds": [{"way": "negate-inputs", "nodes": [node], "fault_at": node}],
        "builder": manifest("a")["builder"] | {"optimization_level": 5},
        "exact_profiles": manifest("a")["exact_profiles"][1:],
    }
    Path("a.engine.json").write_text(json.dumps(tuned))
    cli("build", source, "-o", "a.engine", "--recipe", "a.engine.json", "--save-onnx", "b.onnx")
    assert [manifest("a")[key] for key in SAME] == [tuned[key] for key in SAME]
    assert [n.op_type for n in models.onnx.load("b.onnx").graph.node].count("Neg") == 2


def test_a_recipe_that_misses_is_refused_and_nothing_else_is_tried():
    first(source := models.overflowing(), {"recipe": {"precision": "fp16"}}, batch=2)
    with pytest.raises(trtsmith.ToleranceError, match="Leave out --recipe"):
        again(source)
    assert not Path("b.engine").exists()


def test_other_weights_take_a_recipe_and_another_graph_does_not():
    first(models.mlp(), batch=2, keep_wide="Relu")
    result = again(models.mlp(b1=random(32, seed=5)))
    assert result.verification.passed and any("other weights" in note for note in result.notes)
    other = models.save("(float[N,16] x) => (float[N,16] y) { y = Relu(x) }")
    with pytest.raises(trtsmith.InputError, match="does not fit this model's graph"):
        again(other)


def test_no_file_is_opened_and_no_data_is_shipped_on_a_manifests_word():
    np.save("x.npy", random(4, 16))
    first(source := models.mlp(), batch=2, data="x.npy", store_samples="data", record_paths=True)
    with pytest.raises(trtsmith.InputError, match=r"built with --data\. .* give that again"):
        again(source)
    again(source, data="x.npy")
    assert not {"--store-samples", "--record-paths"} & {*manifest("b")["command"]}
    assert str(Path.cwd()) not in Path("b.engine.json").read_text()


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({}, dict(tune=True), "settles what --tune"),
        ({}, dict(precision="bf16"), "settles what --precision"),
        ({}, dict(keep_wide="Relu"), "settles what --keep-wide"),
        ({}, dict(report="a.engine.json"), "a.engine.json"),
        (
            {"recipe": {"precision": "int8", "ranges": {"x": 1.0}}},
            {},
            "does not fit this model's graph",
        ),
        ({"steps": {"profiles": [{}], "labels": ["a"]}}, {}, "Give --labels"),
        ({}, dict(recipe="a.engine"), "Give '.*a.engine.json'"),
        ({}, dict(recipe="none.json"), "none.json"),
        ({}, dict(recipe="model.onnx"), "cannot be read"),
        ({"command": []}, {}, "records no command"),
        ({"command": ["trtsmith", "build", "m", "--warp", "9"]}, {}, "unknown option '--warp'"),
        ({"rewrites": {"newer-rule": ["y"]}}, {}, "does not fit this model's graph"),
    ],
)
def test_what_cannot_be_repeated_is_refused(changes, options, words):
    stored = json.loads((FIXTURES / "a941e84/m.engine.json").read_text())
    plain = {"command": ["trtsmith", "build", "m", "--batch", "2"], "recipe": {"precision": "fp16"}}
    Path("a.engine.json").write_text(
        json.dumps(stored | plain | {"rewrites": {}, "steps": None} | changes)
    )
    with pytest.raises(trtsmith.InputError, match=words):
        trtsmith.build(models.mlp(), "b.engine", **{"recipe": "a.engine.json"} | options)


@pytest.mark.parametrize(
    ("recorded", "given", "batch", "exact"),
    [
        (dict(batch="1:2:2"), dict(shapes={"x": "3,16"}), (3, 3, 3), []),
        (dict(shapes={"x": "2,16"}), dict(batch=4), (4, 4, 4), []),
        (dict(batch="1:1:3"), dict(batches=[2]), (1, 1, 3), [2, 1, 3]),
        (dict(batch="1:2:2", exact_budget=0), dict(exact_budget="64M"), (1, 2, 2), [2, 1]),
    ],
)
def test_the_callers_options_replace_the_recorded_ones(recorded, given, batch, exact):
    first(source := models.mlp(), **recorded)
    result = again(source, **given)
    assert result.profiles[0]["x"][0] == batch
    assert [profile["x"][0].opt for profile in result.exact_profiles] == exact


def test_data_stands_in_for_a_calibration_so_that_other_weights_can_be_built():
    options = dict(batch=2, precision="int8", tolerance=0.2)
    trtsmith.export(models.mlp(), "q.onnx", data=(x := random(8, 16)), save_calibration="c.npz", **options)  # fmt: skip
    first(models.mlp(), calibration="c.npz", **options)
    result = again(models.mlp(b1=random(32, seed=5, scale=0.1)), data=x)
    assert manifest("b")["recipe"] == manifest("a")["recipe"]
    assert any("flatters the error" in note for note in result.notes)


def test_ranges_from_noise_are_still_called_that():
    first(source := models.mlp(), batch=2, precision="int8", tolerance=0.2, calibrate_on_noise=True)
    assert any("calibrated on noise" in note for note in again(source).notes)


def test_the_options_of_an_earlier_release_keep_their_meaning():
    spec, _ = with_recipe({"recipe": FIXTURES / "a941e84/m.engine.json", "data": "photos"})
    assert (spec.std, spec.pixel_scale, spec.batch) == ((2,), 255, (1, 2, 4))


def test_make_hands_a_recipe_on_and_refuses_a_models_own():
    project = """
        [models.a]
        source = "model.onnx"
        output = "a.engine"
        batch = 2
        targets = ["sm86"]
        [models.b]
        source = "model.onnx"
        output = "b.engine"
        targets = ["sm89"]
        recipe = "%s.engine.json"
    """
    models.mlp()
    Path("trtsmith.toml").write_text(project % "a")
    assert [[m.built for m in trtsmith.make().models] for _ in "12"] == [[True] * 2, [False] * 2]
    assert (manifest("b")["targets"], manifest("b")["profiles"]) == (
        ["sm89"],
        manifest("a")["profiles"],
    )
    Path("trtsmith.toml").write_text(project % "b")
    with pytest.raises(trtsmith.InputError, match="its own manifest"):
        trtsmith.make()


def test_sums_that_were_asked_for_are_recorded_and_settled():
    result = trtsmith.build(source := models.mlp(), "a.engine", batch=2, fp32_sums=True)
    (sums,) = manifest("a")["workarounds"]
    assert sums["way"] == "sum-in-fp32" and sums["nodes"] and result.precision == "fp16"
    assert not any("FP32" in note for note in result.notes)
    with pytest.raises(trtsmith.InputError, match="settles what --fp32-sums"):
        again(source, fp32_sums=False)
