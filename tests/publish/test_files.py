"""The recorded command makes the same engine, from any folder."""

import json
import os
import shlex
from pathlib import Path

import models
import numpy as np
import onnx
import pictured
import pytest

import trtsmith
from trtsmith.formats.planfile import PlanFile
from trtsmith.formats.recipe import Recipe

BUILDER = dict(targets=["sm86", "8.9"], workspace="1G", optimization_level=2, tensorrt="rtx")


def built_again(cli):
    first = json.loads(Path("m.engine.json").read_text())
    for name in ("m.engine", "m.engine.json"):
        Path(name).rename(f"first-{name}")
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    cli(*first["command"][1:])
    second = json.loads(Path("../m.engine.json").read_text())
    for key in first.keys() - {"trials"}:
        assert second[key] == first[key], key
    return first


@pytest.mark.parametrize(
    "options",
    [
        dict(batch="1:2:4", batches=[3], exact_budget="40K", keep_wide="Relu", fp16_io=True, **BUILDER),
        dict(shapes=[{"x": "1:2:2,16"}, {"x": [(3, 4, 8), 16]}], precision="bf16", cut_at="c", metrics={"c": "top1"}, max_samples=3, data="x.npy", targets="sm86"),
        dict(batch=2, precision="auto", tolerance=None, targets="sm86"),
        dict(batch=2, precision="auto", data="x.npy", calibrator="entropy", targets="sm86"),
        dict(batch="1:2:4", precision="int8", data="x.npy", tolerance=0.2, targets="sm86"),
    ],
)  # fmt: skip
def test_the_command_gives_the_same_engine(cli, options):
    np.save("x.npy", models.random(20, 16))
    trtsmith.build(models.mlp(), "m.engine", record_paths=True, **options)
    built_again(cli)


def test_after_auto_the_command_keeps_its_tolerance(cli):
    options = "--batch=2", "--precision=auto", "--keep-wide=*", "--target=sm86", "--record-paths"
    cli("build", models.mlp(), "-o", "m.engine", *options, "--tolerance=1e-5")
    manifest = built_again(cli)
    assert (manifest["precision"], manifest["verification"]["tolerance"]) == ("fp32", 1e-5)


@pytest.mark.frameworks
def test_what_example_inputs_told_is_spelled_out(cli):
    torch = pytest.importorskip("torch")
    Path("net.py").write_text("import torch\ndef make(): return torch.nn.Embedding(9, 8)")
    example = torch.zeros(2, 5, dtype=torch.int32)
    trtsmith.build(
        "net.py:make", "m.engine", example_inputs=example, targets="sm86", record_paths=True
    )
    command = json.loads(Path("m.engine.json").read_text())["command"]
    assert cli(*command[1:], "--json").json["inputs"] == [
        dict(name="input", dtype="int32", shape=[2, 5])
    ]


def test_a_moved_engine_is_rebuilt_in_its_new_place_and_located_with_its_settings():
    trtsmith.build(models.mlp(), "m.engine", batch=2, **BUILDER)
    for suffix in ("", ".json"):
        Path(f"m.engine{suffix}").rename(f"moved.engine{suffix}")
    plan = PlanFile.read(Path("moved.engine"))
    words = shlex.split(plan.rebuild_command)
    assert (words[3:7], words.count("-o")) == (["-o", "moved.engine", "--batch", "2"], 1)
    settings = Recipe.of(plan.manifest).settings
    assert settings.given() == BUILDER | {"targets": ("sm86", "sm89"), "workspace": 1 << 30}


def test_ultralytics_header_holds_the_models_metadata():
    model, metadata = onnx.load(models.mlp()), {"task": "detect", "names": "{0: 'chat noir'}"}
    options = {"batch": 2, "targets": "sm86", "ultralytics_header": True}
    with pytest.raises(trtsmith.InputError, match="class names and the task"):
        trtsmith.build("model.onnx", "m.engine", **options)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "model.onnx")
    plan = PlanFile.read(trtsmith.build("model.onnx", "m.engine", **options).path)
    assert plan.metadata == metadata and plan.manifest.verification["passed"]


@pytest.mark.frameworks
@pytest.mark.ultralytics
@pytest.mark.parametrize("live", [False, True], ids=["its export", "its model"])
def test_ultralytics_own_reader_gets_the_names_the_task_and_the_engines_size(live):
    ultralytics = pytest.importorskip("ultralytics")
    from ultralytics.nn.backends.tensorrt import TensorRTBackend

    class UpToTensorrt(TensorRTBackend):
        """Its loader, which needs a GPU only from where it deserialises the plan."""

        def load_model(self, weight):
            offset, metadata = self.engine_header(weight)
            self.apply_metadata(metadata)
            self.model = Path(weight).read_bytes()[offset:]

    names = {0: "chat noir", 1: "l'été", 2: "犬"}
    if live:
        layers = {"backbone": [[-1, 1, "Conv", [8, 3, 2]]], "head": [[-1, 1, "Classify", ["nc"]]]}
        source = ultralytics.nn.tasks.ClassificationModel({"nc": 3, **layers}, verbose=False)
        source.names = names
    else:
        stated = {"task": "classify", "stride": 1, "batch": 1, "imgsz": [224, 224], "names": names}
        source = pictured.with_metadata(pictured.classifier(), **stated, args={"nms": False})
    shapes = {"images" if live else "x": "4,3,16,16"}
    trtsmith.build(source, "m.engine", shapes=shapes, targets="sm86", ultralytics_header=True)
    loaded = UpToTensorrt("m.engine", "cpu")
    assert (loaded.names, loaded.batch, loaded.imgsz, loaded.stride) == (names, 4, [16, 16], 1)
    assert loaded.task == ultralytics.YOLO("m.engine").task == "classify"  # It guesses "detect".
    assert loaded.model == PlanFile.read(Path("m.engine")).content
