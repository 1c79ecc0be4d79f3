"""PyTorch's modules and files as sources."""

import collections
import json
import shutil
import sys
from pathlib import Path

import models
import numpy as np
import onnx
import pytest

import trtsmith
from trtsmith import BuildError, InputError, ToleranceError

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.frameworks

FACTORY = """
from torch import nn

def make():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5), nn.ReLU())
"""
RANGE = {"input": "1:2:4,3,8:12:16,8:12:16"}


def trained():
    Path("nets.py").write_text(FACTORY)
    exec(FACTORY, found := {})
    torch.manual_seed(5)
    module = found["make"]()
    module(torch.randn(8, 3, 8, 8) * 3)  # Moves the running statistics.
    return module


def assert_computes(path, module, name="input"):
    x = models.random(3, 3, 9, 15)
    expected = module.eval()(torch.from_numpy(x)).detach().numpy()
    assert models.error(models.reference(path, **{name: x})["output"], expected) < 1e-5


def test_a_live_module_in_training_mode_is_built_in_eval_mode_and_left_as_it_was():
    module = trained()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    options = {"precision": "fp32", "save_onnx": "m.onnx", "targets": ["sm86"]}
    result = trtsmith.build(
        module, "m.engine", shapes=RANGE | {"input": "1:1:4,3,8:9:16,8:9:16"}, **options
    )
    assert result.reference.startswith("PyTorch")
    assert all(layer.training for layer in module.modules())
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())
    assert_computes("m.onnx", module)


Pair = collections.namedtuple("Pair", "low high")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 4)

    def forward(self, ids, unused, *, extra, scale=1.0, bias=None):
        y = self.table(ids) * extra["gain"][..., None] * scale
        return {"sum": y.sum(1), "ends": Pair(y.amin(1), y.amax(1)), "same": ids, "none": None}


def nested_call(batch, length):
    keywords = {"extra": {"gain": torch.rand(batch, length)}, "scale": 3.0}
    return {"ids": torch.randint(30, (batch, length)), "unused": torch.ones(7), **keywords}


@pytest.mark.parametrize("device", ["onnx", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nested_arguments_and_results_survive_and_the_engine_stands_in_for_the_module(device):
    module = Nested()
    result = trtsmith.build(
        module, "m.engine", example_inputs=nested_call(1, 5), shapes={"ids": "1:2:4,2:5:9"},
        save_onnx="m.onnx", targets=["sm86"] * (device == "onnx"),
    )  # fmt: skip
    assert [(s.name, s.dtype, s.shape) for s in result.inputs] == [
        ("ids", "int64", (None, None)),
        ("unused", "float32", (7,)),
        ("extra.gain", "float32", (None, None)),
    ]
    assert [spec.name for spec in result.outputs] == ["sum", "ends.low", "ends.high", "same"]
    runner = trtsmith.load("m.onnx" if device == "onnx" else "m.engine")
    runner.manifest = json.loads(Path("m.engine.json").read_text())
    stand_in, tree = runner.as_module(), torch.utils._pytree
    for place in {"cpu", device} - {"onnx"}:
        call = tree.tree_map_only(torch.Tensor, lambda t: t.to(place), nested_call(3, 7))  # noqa: B023
        ours, theirs = stand_in(**call), module.to(place)(**call)
        assert type(ours["ends"]) is Pair
        torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=2e-2)
    for change, words in [({"scale": 2.0}, "scale=3.0"), ({"bias": 1}, "without the argument")]:
        with pytest.raises(InputError, match=words):
            stand_in(**call | change)


def test_data_gives_names_types_and_shapes():
    class Masked(nn.Embedding):
        def forward(self, ids=None, other=None, mask=None):
            return super().forward(ids) * mask[..., None]

    data = {"mask": np.ones((6, 5)), "ids": np.arange(30).reshape(6, 5), "labels": np.ones(6)}
    np.savez("data.npz", **data)
    result = trtsmith.export(Masked(30, 4), "m.onnx", data="data.npz", batch="1:2:4", opset=15)
    assert [(s.name, s.dtype, s.shape) for s in result.inputs] == [
        ("ids", "int64", ("batch", 5)),
        ("mask", "float32", ("batch", 5)),
    ]
    assert onnx.load("m.onnx").opset_import[0].version == 15
    with pytest.raises(InputError, match=r"\(ids, other, mask\) are inputs"):
        trtsmith.export(Masked(30, 4), "m.onnx")
    with pytest.raises(InputError, match="--dtype"):
        trtsmith.export(Masked(30, 4), "m.onnx", shapes={"ids": "1,5", "mask": "1,5"})


def test_torchscript_and_pt2_files():
    module, x = trained().eval(), torch.randn(2, 3, 9, 9)
    torch.jit.script(module).save("script.pt")
    auto = torch.export.Dim.AUTO
    dynamic = torch.export.export(module, (x,), dynamic_shapes=({0: auto, 2: auto, 3: auto},))
    torch.export.save(dynamic, "dynamic.pt2")
    for file in ("script.pt", "dynamic.pt2"):
        trtsmith.export(file, "m.onnx", shapes=RANGE)
        assert_computes("m.onnx", module)
    with pytest.raises(InputError, match="Axis 2 of input 'input' is fixed at 9"):
        trtsmith.export(
            torch.export.export(module, (x,)), "m.onnx", shapes={"input": "2,3,8:9:16,9"}
        )


def test_a_factory_with_a_nested_and_prefixed_checkpoint_serves_every_command(cli):
    module = trained()
    state = {f"module.{name}": tensor for name, tensor in module.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, "last.pth")
    source, shape = ("nets.py:make", "--weights", "last.pth"), f"--shape=input={RANGE['input']}"
    cli("export", *source, shape, "-o", "m.onnx")
    assert_computes("m.onnx", module)
    assert cli("verify", *source, "m.onnx", shape, "--json").json["passed"]
    rows = cli("bench", *source, "m.onnx", shape, "--seconds=0.02", "--json").json["rows"]
    assert [row["ran_on"].split()[0] for row in rows[:2]] == ["PyTorch", "ONNX"]
    assert rows[1]["error"] < 1e-5


def test_safetensors_and_pixels():
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file((module := trained()).state_dict(), "w.safetensors")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 9, 12, 3), np.uint8)
    options = {"weights": "w.safetensors", "data": pixels, "uint8_images": "input", "mean": 0.5}
    trtsmith.export("nets.py:make", "m.onnx", batch=2, **options)
    expected = module.eval()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5)
    assert models.error(trtsmith.load("m.onnx")(pixels)["output"], expected.detach().numpy()) < 1e-5
    torch.save(module.state_dict(), "w.pth")
    for file in ("w.safetensors", "w.pth"):
        with pytest.raises(InputError, match=rf"models\.py:make_model --weights {file}"):
            trtsmith.export(file, "m.onnx")


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("exploded"),)


def test_pickles_run_only_with_the_flag():
    torch.save(module := trained(), "whole.pt")
    torch.save({"state_dict": module.state_dict(), "more": Bomb()}, "bomb.pth")
    for source, weights in (("whole.pt", None), ("nets.py:make", "bomb.pth")):
        with pytest.raises(InputError, match="--allow-pickle"):
            trtsmith.export(source, "m.onnx", shapes=RANGE, weights=weights)
    assert not Path("exploded").exists()
    trtsmith.export("whole.pt", "m.onnx", shapes=RANGE, allow_pickle=True)
    assert_computes("m.onnx", module)


def test_a_wrong_export_is_the_exporters_fault_and_its_layer_is_named():
    class TwoFaced(nn.Module):
        def forward(self, x):
            exporting = torch.compiler.is_exporting() or torch.onnx.is_in_onnx_export()
            return x.tanh() if exporting else x.sin()

    module = nn.Sequential(nn.Linear(4, 4), TwoFaced(), nn.Linear(4, 4))
    with pytest.raises(ToleranceError, match=r"(?s)'1' \(TwoFaced\).*at fault, not TensorRT"):
        trtsmith.export(module, "m.onnx", shapes={"input": "1:2:4,4"})
    assert not Path("m.onnx").exists()


def test_a_size_that_is_traced_in_never_passes_for_dynamic():
    class Counts(nn.Module):
        def forward(self, x):
            return sum(x[row] * row for row in range(int(x.shape[0]))) + x

    with pytest.raises((BuildError, ToleranceError), match="fixed axis 0 of input 'x' at 2"):
        trtsmith.export(Counts(), "m.onnx", shapes={"x": "1:2:4,4"})


def test_anothers_export_is_matched_by_position_and_its_fault_is_located():
    module = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    w1, b1, w2, _ = (p.detach().numpy() for p in module.parameters())
    nn.init.zeros_(module[2].bias)
    right, wrong = (models.mlp(f"{k}.onnx", w1=w1.T, b1=b1, w2=w2.T * k) for k in (1, 2))
    result = trtsmith.verify(module, right, wrong, batch=3)
    assert [candidate.verification.passed for candidate in result.candidates] == [True, False]
    assert result.first_divergence.node == "2"


def test_another_interpreter_is_used_and_its_missing_framework_exits_3(cli):
    torch.jit.script(trained()).save("script.pt")
    Path("hide").mkdir()
    Path("hide/torch.py").write_text("raise ModuleNotFoundError('none here', name='torch')")
    Path("python").write_text(f'#!/bin/sh\nPYTHONPATH=hide:$PYTHONPATH exec {sys.executable} "$@"')
    shutil.copymode(sys.executable, "python")
    done = cli("export", "script.pt", "-o", "m.onnx", "--python", "./python", status=3)
    assert "pip install torch" in done.stderr
    Path("hide/torch.py").write_text("raise RuntimeError('an operator does not exist')")
    done = cli("export", "script.pt", "-o", "m.onnx", "--python", "./python", status=3)
    assert "installed but cannot be imported. RuntimeError: an operator" in done.stderr
    done = cli("export", "script.pt", "-o", "m.onnx", "--python", "./absent", status=2)
    assert "cannot be started" in done.stderr


def test_a_factory_that_kills_its_process_is_an_error():
    Path("nets.py").write_text("import os\ndef make(): os.abort()")
    with pytest.raises(InputError, match=r"crashed \(Aborted\)"):
        trtsmith.export("nets.py:make", "m.onnx")


@pytest.mark.ultralytics
def test_an_ultralytics_checkpoint():
    ultralytics = pytest.importorskip("ultralytics")
    (yolo := ultralytics.YOLO("yolo11n.yaml")).save("yolo.pt")
    options = {"shapes": {"images": "1:2:2,3,64:96:96,64:96:96"}}
    with pytest.raises(InputError, match=r"Ultralytics.*--allow-pickle"):
        trtsmith.export("yolo.pt", "m.onnx", **options)
    trtsmith.export("yolo.pt", "m.onnx", allow_pickle=True, **options)
    x = models.random(2, 3, 64, 96)
    expected = yolo.model.eval()(torch.from_numpy(x))[0].detach().numpy()
    assert models.error(models.reference("m.onnx", images=x)["output0"], expected) < 1e-3


@pytest.mark.parametrize("opset", [None, 17])
def test_a_branch_on_the_data_or_on_one_size_is_never_traced_away(opset):
    class OnData(nn.Module):
        def forward(self, x):
            return x / 255 if x.T.max() > 20 else x + 1

    class OnSize(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[1] == 48 else x + 1

    options = {"shapes": {"x": "1,8:32:64"}, "opset": opset}
    with pytest.raises(BuildError, match=r"test_torch\.py:\d+, Python reads a value"):
        trtsmith.export(OnData(), "m.onnx", **options)
    with pytest.raises(ToleranceError, match=r"\(1, 48\)"):
        trtsmith.export(OnSize(), "m.onnx", **options)
    assert trtsmith.export(torch.jit.script(OnData()), "m.onnx", **options).verification.passed


@pytest.mark.parametrize(
    ("condition", "size"),
    [
        (lambda x: 100 < len(x) < 110, 101),
        (lambda x: x.shape[0] > 50 and x.shape[0] % 35 == 0, 70),
    ],
)
def test_a_branch_on_len_or_behind_another_branch_is_found(condition, size):
    class OnSize(nn.Module):
        def forward(self, x):
            return x * 2 if condition(x) else x + 1

    with pytest.raises(ToleranceError, match=rf"\({size}, 4\)"):
        trtsmith.export(OnSize(), "m.onnx", shapes={"x": "1:8:200,4"})


def test_a_trace_made_in_training_mode_is_refused():
    traced = torch.jit.trace(trained()[:2], torch.randn(2, 3, 8, 8))
    with pytest.raises(InputError, match="traced in training mode"):
        trtsmith.export(traced, "m.onnx", shapes=RANGE)


@pytest.mark.gpu
def test_a_module_on_the_gpu_is_built_verified_and_timed_there():
    module = trained().cuda()
    trtsmith.build(module, "m.engine", shapes={"input": "2,3,32,32"})
    assert trtsmith.verify(module, "m.engine").passed
    rows = trtsmith.bench(module, "m.engine", seconds=0.05).rows
    assert [row.ran_on.endswith(torch.cuda.get_device_name()) for row in rows] == [True, True]
    assert rows[1].error < 1e-2
    assert module.training and next(module.parameters()).is_cuda


def test_inspect_reads_the_inputs_types_from_the_data():
    ids, options = np.arange(8).reshape(2, 4), {"shapes": {"input": "2,4"}, "precision": "fp32"}
    module = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4))
    trtsmith.build(module, "net.engine", data=ids, **options)
    assert trtsmith.inspect("net.engine", source=module, data=ids).size.parts


class OnlyOnTheCpu(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.ones(8)


@pytest.mark.gpu
@pytest.mark.parametrize(("layer", "device"), [(nn.Linear, "cuda"), (OnlyOnTheCpu, "cpu")])
def test_the_reference_runs_on_the_gpu_in_true_fp32_where_it_can(layer, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    module = layer(512, 8)
    result = trtsmith.export(
        module,
        "net.onnx",
        shapes={"x": "1:32:64,512"} if device == "cpu" else {"input": "1:32:64,512"},
        precision="fp32",
    )
    assert result.reference.endswith("CPU" if device == "cpu" else torch.cuda.get_device_name())
    assert result.verification.error < 1e-5
    assert module.weight.device.type == "cpu"


class WithALearntBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.projection = nn.Parameter(torch.randn(2, 8, 8)), nn.Linear(16, 48)

    def forward(self, x):
        heads = self.projection(x).reshape(x.shape[0], 8, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads.unbind(), 2 * self.table[None])
        return mixed.transpose(1, 2).reshape(x.shape)


def test_attention_with_a_learnt_bias_needs_no_other_exporter():
    result = trtsmith.export(WithALearntBias(), "net.onnx", shapes={"x": "1:2:4,8,16"})
    assert not any("was used" in note for note in result.notes)


PADDED = {"ids": np.arange(64, dtype="f4").reshape(4, 16), "mask": np.tri(4, 16, 10, "f4")}


class PadsItsMask(nn.Module):
    def forward(self, ids, mask):
        if mask.shape[1] != ids.shape[1]:
            mask = nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]))
        return (ids + 1.0) * mask


def test_a_mask_of_another_length_is_a_note_and_no_wrong_result():
    shapes = dict.fromkeys(("ids", "mask"), "1:2:4,4:8:16")
    result = trtsmith.export(
        PadsItsMask(), "net.onnx", shapes=shapes, data=PADDED, precision="fp32"
    )
    assert any("'ids' and 'mask' the same shape" in note for note in result.verification.notes)
    assert trtsmith.verify(PadsItsMask(), "net.onnx", data=PADDED).passed


class TakesALongerMask(nn.Module):
    def forward(self, ids, mask):
        if not torch.compiler.is_exporting():
            mask = nn.functional.pad(mask, (0, ids.shape[1]))
        return (ids + 1.0) * mask[:, torch.arange(ids.shape[1], device=ids.device)]


@pytest.mark.parametrize(
    ("job", "output"),
    [("export", "net.onnx"), pytest.param("build", "net.engine", marks=pytest.mark.gpu)],
)
def test_inputs_that_must_have_one_shape_are_checked_at_no_other(job, output):
    shapes = dict.fromkeys(("ids", "mask"), "1:2:4,4:8:16")
    result = getattr(trtsmith, job)(
        TakesALongerMask(), output, shapes=shapes, data=PADDED, precision="fp32"
    )
    assert any("'ids' and 'mask' the same shape" in note for note in result.verification.notes)
    assert all(case.shapes["ids"] == case.shapes["mask"] for case in result.verification.cases)


@pytest.mark.gpu
def test_an_engine_refuses_such_a_mask():
    shapes = dict.fromkeys(("ids", "mask"), "1:2:4,4:8:16")
    trtsmith.build(PadsItsMask(), "net.engine", shapes=shapes, data=PADDED, exact_budget=0)
    assert trtsmith.verify(PadsItsMask(), "net.engine", data=PADDED).passed
    with trtsmith.load("net.engine") as engine, pytest.raises(trtsmith.TrtsmithError):
        engine(
            {
                "ids": np.ones((2, 8), engine.inputs[0].dtype),
                "mask": np.ones((2, 4), engine.inputs[1].dtype),
            }
        )


class CausalIfSquare(nn.Module):
    def forward(self, q, k):
        scores = q @ k.mT
        return scores.tril() if q.shape[1] == k.shape[1] else scores


def test_a_branch_on_two_equal_lengths_is_not_traced_in():
    with pytest.raises(ToleranceError, match="branch may have been traced in"):
        trtsmith.export(CausalIfSquare(), "net.onnx", shapes=dict.fromkeys("qk", "1,2:16:64,8"))


def test_pytorch_2_6_tries_its_older_exporter_first(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.6.0"))
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    result = trtsmith.export(module, "net.onnx", shapes={"input": "1:2:4,4"})
    assert "TorchScript" in result.exporter and "was used, because" not in str(result.notes)


def test_data_under_another_name_than_the_input_is_named_as_the_cause():
    with pytest.raises(InputError, match="The data has 'images', but no 'input'"):
        trtsmith.export(trained(), "m.onnx", data={"images": models.random(4, 3, 8, 8)})
