"""A model of two parts, as a folder."""

import json
import shutil
from pathlib import Path

import models
import numpy as np
import pytest
from models import random

import trtsmith
from trtsmith.formats.bundle import write_bundle

FIXTURE = Path(__file__).parents[1] / "fixtures/chain-1.bundle"
W, V = random(8, 6, seed=1), random(6, 4, seed=2)
X, BIAS = random(7, 8, seed=3), random(7, 4, seed=4)
Y = np.tanh(X @ W) @ V + BIAS
BUNDLE = Path("m.bundle")


def bundled(make=trtsmith.export, suffix=".onnx", **options):
    encoder = "(float[N,8] x) => (float[N,6] hidden) { m = MatMul(x, w)  hidden = Tanh(m) }"
    head = "(float[N,6] hidden, float[N,4] bias) => (float[N,4] y) { m = MatMul(hidden, w)  y = Add(m, bias) }"
    parts = {}
    for name, text, weight in (("encoder", encoder, W), ("head", head, V)):
        parts[name] = make(
            models.save(text, w=weight), name + suffix, batch="1:2:4", **options
        ).path
    write_bundle(BUNDLE, parts)
    for file in (*Path().glob("encoder.*"), *Path().glob("head.*")):
        file.unlink()


def assert_it_is_one_model(folder, tolerance):
    with trtsmith.load(folder) as model:
        assert list(model.parts) == ["encoder", "head"]
        assert [spec.name for spec in model.inputs + model.outputs] == ["x", "bias", "y"]
        assert models.error(model({"x": X[:3], "bias": BIAS[:3]})["y"], Y[:3]) < tolerance
        assert models.error(model.parts["encoder"](X[:2])["hidden"], np.tanh(X[:2] @ W)) < tolerance
    result = trtsmith.run(folder, {"x": X, "bias": BIAS})  # More than one call takes.
    assert models.error(result.arrays["y"], Y) < tolerance
    return result


def test_two_graphs_are_one_model():
    bundled()
    assert_it_is_one_model(BUNDLE, 1e-5)


@pytest.mark.gpu
def test_two_engines_are_one_model():
    bundled(trtsmith.build, ".engine", exact_budget=0)
    assert "TensorRT" in assert_it_is_one_model(BUNDLE, 1e-2).ran_on


def test_an_engines_manifest_and_samples_go_with_it():
    bundled(trtsmith.build, ".engine", exact_budget=0, targets="sm86")
    assert {file.name for file in BUNDLE.glob("head*")} == {
        "head.engine", "head.engine.json", "head.engine.samples"
    }  # fmt: skip
    assert trtsmith.inspect(BUNDLE).parts["head"].precision == "fp16"


def test_version_1_opens():
    assert_it_is_one_model(FIXTURE, 1e-5)


def test_bench_inspect_and_package_take_it_as_one_model(cli):
    rows = trtsmith.bench(FIXTURE, FIXTURE, seconds=0.01).rows
    assert [(row.batch, row.error) for row in rows[::2]] == [(1, 0), (2, 0), (4, 0)]
    assert list(cli("inspect", str(FIXTURE), "--json").json["parts"]) == ["encoder", "head"]
    assert "its parts are encoder, head" in cli("inspect", str(FIXTURE)).stdout
    made = trtsmith.package(FIXTURE, "repo")
    assert made.max_batch_size == 4
    assert_it_is_one_model(made.path / "model.bundle", 1e-5)


def with_index(**changes):
    index = BUNDLE / "bundle.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda: shutil.copy(BUNDLE / "encoder.onnx", BUNDLE / "head.onnx"), "head.onnx.*differs"),
        (lambda: (BUNDLE / "head.onnx").unlink(), "head.onnx' is missing"),
        (lambda: (BUNDLE / "bundle.json").unlink(), "index.*does not exist"),
        (lambda: with_index(format_version=2), "Upgrade trtsmith"),
        (lambda: with_index(task="paint"), "'paint'.*Upgrade trtsmith"),
        (lambda: with_index(parts=[]), "damaged"),
        (lambda: with_index(parts=[{"name": "a", "files": {"../m.onnx": ""}}]), "damaged"),
    ],
)
def test_a_bundle_that_is_not_whole_is_refused(spoil, words):
    shutil.copytree(FIXTURE, BUNDLE)
    spoil()
    with pytest.raises(trtsmith.InputError, match=words):
        trtsmith.load(BUNDLE)


def test_two_parts_of_one_file_name_leave_nothing():
    for folder in "ab":
        Path(folder).mkdir()
        shutil.copy(FIXTURE / "head.onnx", folder)
    with pytest.raises(trtsmith.InputError, match="already reads or writes"):
        write_bundle(BUNDLE, {folder: Path(folder, "head.onnx") for folder in "ab"})
    assert not list(BUNDLE.iterdir())
