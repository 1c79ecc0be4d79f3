import json
import os
import shutil
import struct
from pathlib import Path

import models
import onnx
import pytest

import trtsmith
from trtsmith.compile.builder import Builder
from trtsmith.core.shapes import parse_axes
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.graph.io import read_model
from trtsmith.report.size.accounting import account
from trtsmith.report.size.anatomy import dissect
from trtsmith.runtime.tensorrt.layers import parse_layers


def parts(size):
    assert sum(part.bytes for part in size.parts) == size.total_bytes
    assert all(part.bytes >= 0 for part in size.parts)
    return {part.cause: part.bytes for part in size.parts}


def test_an_onnx_file(cli):
    command = "inspect", models.mlp(), "--batch", "4", "--nodes", "--weight-values"
    facts = cli(*command, "--json").json
    assert facts["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["N", 16]}]
    assert facts["operators"] == {"MatMul": 2, "Add": 1, "Relu": 1}
    assert facts["arithmetic"]["operations"] == 4 * (2 * 2 * 16 * 32 + 2 * 32)
    assert facts["size"]["total_bytes"] == os.path.getsize("model.onnx")
    assert (facts["size"]["parts"][0]["cause"], facts["size"]["parts"][0]["bytes"]) == (
        "float32 weights",
        4224,
    )
    bias = models.random(32, seed=2, scale=0.1)
    assert facts["weights"][-1]["range"] == [bias.min(), bias.max()]
    assert facts["weights"][-1]["first_values"] == bias[:5].tolist()
    assert "Node 'b_node' (Add)" in cli(*command).stdout


def test_what_would_be_repaired_and_what_would_block():
    text = "(double[1,5000] x) => (double[1,4000] y) { y, places = TopK(x, k) }"
    facts = trtsmith.inspect(models.save(text, k=[4000]))
    assert [repair.name for repair in facts.repairs] == ["doubles"]
    assert [(blocker.node, blocker.operator) for blocker in facts.blockers] == [("y_node", "TopK")]
    facts = trtsmith.inspect(
        models.save("(seq(float[3]) x) => (int64 y) { y = SequenceLength(x) }")
    )
    assert "not a tensor of numbers" in facts.blockers[0].why


def test_large_external_weights_are_not_read(monkeypatch):
    model = models.proto(
        "(float[1,256] x) => (float[1,256] y) { y = MatMul(x, w) }", w=models.random(256, 256)
    )
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin")
    for method in ("numpy", "tobytes", "tofile"):
        monkeypatch.setattr(
            f"onnx_ir.ExternalTensor.{method}", lambda *_: pytest.fail("it was read")
        )
    facts = trtsmith.inspect("m.onnx")
    assert (facts.blockers, parts(facts.size)["float32 weights"]) == ((), 4 * 256 * 256)


STEM = "(float[N,3,256,256] x) => (float[N,16,128,128] y) { y = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) }"
SHAPES = [{"x": f"{batch},3,256,256"} for batch in ("1:2:32", "32")]


@pytest.fixture
def foreign():
    """A plain FP16 engine with no manifest, behind the header that Ultralytics writes."""
    trtsmith.export(
        models.save(STEM, w=models.random(16, 3, 3, 3)),
        "half.onnx",
        batch="1:1:2",
        precision="fp16",
    )
    profiles = [{"x": parse_axes(each["x"])} for each in SHAPES]
    with Builder(BuilderSettings(tensorrt="rtx"), None) as builder:
        plan = builder.build(read_model(Path("half.onnx")), profiles).path.read_bytes()
    Path("m.engine").write_bytes(struct.pack("<i", 13) + b'{"stride": 2}' + plan)
    return "m.engine"


def test_anyones_engine_is_explained_and_the_largest_cause_is_confirmed_by_removing_it(
    cli, foreign
):
    facts = trtsmith.inspect(foreign, source="half.onnx", shapes=SHAPES, experiments=True)
    found, padding = parts(facts.size), 32 * 256 * 256 * 2
    assert facts.size.total_bytes == os.path.getsize(foreign)
    assert found["folded constants"] == pytest.approx(padding, rel=0.01)
    assert found["unexplained"] < 0.1 * facts.size.total_bytes
    assert "y_node" in facts.size.grew_most[0].nodes
    (remedy,) = (each for each in facts.size.remedies if each.action.startswith("Pad"))
    assert (remedy.basis, remedy.saves_bytes) == ("measured", pytest.approx(padding, rel=0.1))
    plain = cli("inspect", foreign, "--json").json
    assert (plain["flavour"], plain["loads_here"], plain["metadata"]) == (
        "rtx",
        False,
        {"stride": 2},
    )
    assert [(s["name"], s["dtype"], s["shape"][1:]) for s in plain["inputs"]] == [
        ("x", "float32", [3, 256, 256])
    ]


def test_our_engine_finds_its_source_and_names_the_layer_that_a_rewrite_enlarged(cli):
    text = "(float[1,3,64,64] x) => (float[1,64,32,32] y) { y = Conv<pads=[3,3,3,3], strides=[2,2]>(x, w) }"
    trtsmith.build(models.save(text, w=models.random(64, 3, 7, 7)), "m.engine", targets=["sm86"])
    facts = trtsmith.inspect("m.engine", experiments=True)
    assert parts(facts.size)["weights in a larger layout"] == 2 * 64 * (16 * 4 * 4 - 3 * 7 * 7)
    assert "Leave out the speed rewrites" in [remedy.action for remedy in facts.size.remedies]
    assert "Profile 0: 'x' 1,3,64,64" in cli("inspect", "m.engine").stdout


def test_winograd_and_edge_mask_tactics_are_recognised():
    """This is the inspector's form on TensorRT proper, which has not been run."""
    tactics = (
        "volta_scudnn_winograd_128x128_ldg1_ldg4_relu_tile148t_nt_v1",
        "volta_scudnn_128x64_relu_small_nn_v1",
    )
    weights = {
        "Weights": {"Type": "Float", "Count": 9000},
        "Inputs": [{"Format/Datatype": "Row major linear FP32"}],
    }
    layers = parse_layers(
        json.dumps({"Layers": [{"Name": t[:21], "TacticName": t, **weights} for t in tactics]})
    )
    size = account(200_000, dissect(b"ftrt" + bytes(200)), None, "fp32", layers)
    assert parts(size) == {
        "weights": 72_000,
        "weights in a larger layout": 28_000,
        "unexplained": 100_000,
    }
    assert layers[0].precision == "fp32"
    assert any("edge-mask" in each.action and "128x64" in each.action for each in size.remedies)


def test_stripping_is_offered_only_where_it_works(cli):
    done = cli("build", models.mlp(), "-o", "m.engine", "--batch=2", "--strip-weights", status=3)
    assert "cannot strip or refit" in done.stderr


def test_a_weight_that_two_layers_share_is_named_as_the_cause_of_the_size():
    text = """(int64[2,8] x) => (float[2,8,40001] y) {
        e = Gather(w, x)  t = Transpose(w)  y = MatMul(e, t)
    }"""
    source = models.save(text, w=models.random(40_001, 128, scale=0.1))
    result = trtsmith.build(source, "m.engine", targets=["sm86"])
    assert parts(result.size)["copies of shared weights"] == pytest.approx(40_001 * 256, rel=1e-3)
    assert "above all for copies of shared weights" in result.notes[-1]


def test_build_remarks_on_an_engine_that_dwarfs_its_weights():
    options = dict(batch="1:2:32", batches=range(3, 32), targets=["sm86"], exact_budget="16M")
    notes = trtsmith.build(models.residual_cnn(), "m.engine", **options).notes
    assert "much larger than its weights" in notes[-1] and "for kernels" in notes[-1]


@pytest.mark.gpu
def test_with_a_gpu_the_layers_and_the_memory_are_shown(cli):
    trtsmith.build(models.residual_cnn(), "m.engine", batch="1:2:4", exact_budget=0)
    shutil.copy("m.engine", "bare.engine")
    facts = trtsmith.inspect("bare.engine")
    assert (facts.loads_here, facts.inputs[0].shape) == (True, (None, 3, 16, 16))
    assert (facts.profiles[0]["x"][0], facts.device_memory_bytes > 0) == ((1, 2, 4), True)
    (layer,) = (layer for layer in facts.layers if "c_node" in layer.nodes)
    assert (layer.precision, bool(layer.tactic)) == ("fp16", True)
    assert "tactic" in cli("inspect", "m.engine", "--nodes", gpu=True).stdout
