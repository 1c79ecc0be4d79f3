"""What was released keeps working: programs written against it, and the files that it stored."""

import inspect
import json
import shutil
from pathlib import Path

import models
import numpy as np
import pytest
from PIL import Image

import trtsmith

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = FIXTURES / "edcc3db"

# Each keyword, at its default.
PREPROCESSING = dict(
    fit=None, bgr=False, mean=None, std=None, modalities=None, clip=None, standardise=False,
    background=None,
)  # fmt: skip
INPUTS = PREPROCESSING | dict(
    shapes=None, batch=None, batches=None, data=None, weights=None, example_inputs=None,
    dtypes=None, python=None, allow_pickle=False, values=None, plugins=(), opset=None, cut_at=(),
    reference=None, allow_random=False,
)  # fmt: skip
JUDGING = INPUTS | dict(max_samples=64, tolerance=None, metrics=None)
CONVERTING = JUDGING | dict(
    keep_wide=(), calibrator=None, calibration=None, save_calibration=None,
    calibrate_on_noise=False, uint8_images=(), fp16_io=False,
)  # fmt: skip
BUILDING = CONVERTING | dict(
    precision="fp16", save_onnx=None, tune=False, tune_seconds=300.0, exact_budget=64 << 20,
    workspace=None, optimization_level=None, targets=(), tensorrt=None, refit=False,
    strip_weights=False, report=None,
)  # fmt: skip
# By function: its leading arguments in order, its keywords, and a fact that shows the defaults.
CALLS = {
    "build": (dict(source="model.onnx", output="m.engine"), BUILDING, lambda r: r.precision == "fp16"),
    "export": (dict(source="model.onnx", output="m.onnx"), CONVERTING | dict(precision="fp32"), lambda r: r.precision == "fp32"),
    "verify": (dict(source="model.onnx", candidates="model.onnx"), JUDGING | dict(locate=True, report=None), lambda r: r.passed),
    "bench": (dict(models="model.onnx"), INPUTS | dict(seconds=1.0, layers=False, device=None, report=None), lambda r: len(r.rows) == 1),
    "inspect": (dict(model="model.onnx"), INPUTS | dict(nodes=False, weight_values=False, source=None, experiments=False, report=None), lambda r: r.nodes == ()),
    "run": (dict(model="model.onnx", data="a.png", output=None), PREPROCESSING | dict(device=None, independent=None, plugins=()), lambda r: r.arrays["y"].max() == 1),
    "package": (dict(model="model.onnx", triton="repository"), dict(name=None, instances=1, queue_microseconds=100, shapes=None, batch=None, gpu=False), lambda r: r.name == "model"),
    "load": (dict(path="model.onnx"), dict(device=None, cuda_graphs=16, plugins=()), lambda r: r.precision == "fp32"),
    "read_data": (dict(path="a.png", shape=(1, 3, 4, 4)), PREPROCESSING, lambda r: next(r).max() == 1),
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_every_argument_and_keyword_is_still_taken(name):
    models.save("(float[1,3,4,4] x) => (float[1,3,4,4] y) { y = Relu(x) }")
    Image.new("RGB", (4, 4), "white").save("a.png")
    function, (leading, keywords, holds) = getattr(trtsmith, name), CALLS[name]
    assert list(inspect.signature(function).parameters)[: len(leading)] == list(leading)
    assert holds(function(*leading.values(), **keywords))
    assert holds(function(*leading.values()))
    with pytest.raises(TypeError, match="no_such_keyword"):
        function(*leading.values(), no_such_keyword=1)


def test_the_exceptions_keep_their_tree_and_their_statuses():
    statuses = dict(
        ToleranceError=1, InputError=2, BuildError=2, ExecutionError=2, UnavailableError=3
    )
    for name, status in statuses.items():
        assert issubclass(error := getattr(trtsmith, name), trtsmith.TrtsmithError)
        assert error.exit_status == status
    assert issubclass(trtsmith.InputError, ValueError)
    assert trtsmith.ToleranceError("words", "figures").verification == "figures"


@pytest.mark.gpu
def test_an_engine_keeps_its_attributes():
    trtsmith.build(models.mlp(), "m.engine", batch=2)
    with trtsmith.load("m.engine", device=0, cuda_graphs=0) as engine:
        assert engine.manifest == json.loads(Path("m.engine.json").read_text())
        assert (engine.is_engine, engine.metadata, engine.precision) == (True, None, "fp16")
        assert engine.pinned(shape=(2, 16), dtype=None).dtype == np.float32


def test_a_stored_manifest_opens_and_is_carried_on_but_for_its_paths():
    """Plans are tied to their TensorRT, so the one beside this manifest is only a header."""
    for name in ("m.engine", "m.engine.json"):
        shutil.copy(STORED / name, name)
    facts = trtsmith.inspect("m.engine")
    assert (facts.precision, facts.targets) == ("int8", ("sm86",))
    assert [(spec.name, spec.dtype) for spec in facts.inputs] == [("x", "uint8")]
    assert [profile["x"][0] for profile in facts.profiles] == [
        (1, 2, 4),
        *[(n,) * 3 for n in (2, 1, 4)],
    ]
    packaged = trtsmith.package("m.engine", "repository")
    assert packaged.max_batch_size == 4
    stored, shipped = (json.loads(path.read_text()) for path in (Path("m.engine.json"), packaged.path / "model.engine.json"))  # fmt: skip
    assert {key for key in stored if stored[key] != shipped[key]} == {"source", "command", "notes"}
    assert stored["source"]["path"] not in json.dumps(shipped)


def test_a_stored_calibration_still_builds_its_model():
    options = {"batch": "1:2:4", "uint8_images": "x", "mean": 0.5, "precision": "int8"}
    source, calibration = STORED / "model.onnx.bin", STORED / "calibration.npz"
    result = trtsmith.export(source, "q.onnx", calibration=calibration, **options)
    assert (result.verification.real_samples, result.mix.narrow_share > 0.5) == (5, True)
    assert "Calibrated on 15 samples, and judged on others." in result.notes


def test_stored_results_serve_as_a_reference_and_are_still_written_alike():
    source, data = STORED / "model.onnx.bin", STORED / "inputs"
    result = trtsmith.export(
        source, "m.onnx", batch="1:2:4", data=data, reference=STORED / "run.npz"
    )
    assert result.verification.error < 1e-6
    stored, now = np.load(STORED / "run.npz"), trtsmith.run(source, data).arrays
    assert list(now) == list(stored) == ["y", "source_files"]
    assert now["source_files"].tolist() == stored["source_files"].tolist()
    np.testing.assert_allclose(now["y"], stored["y"], atol=1e-5)
