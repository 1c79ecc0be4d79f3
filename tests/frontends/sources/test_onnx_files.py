from pathlib import Path

import models
import numpy as np
import onnx
import pytest

import trtsmith
from trtsmith import InputError
from trtsmith.graph.io import read_model, serialise
from trtsmith.verification.cases import ORDERS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "HTML page"),
        (b"PK\x03\x04....", "zip archive"),
        (b"\x08\x0a\x3a\xff\xff\x01abc", "cut off"),
        (b"vtrt....", "is an engine"),
    ],
)
def test_a_file_that_is_no_model_is_called_what_it_is(content, words):
    Path("m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=words):
        trtsmith.export("m.onnx", "out.onnx")


def test_external_weights_are_carried_over_or_missed_by_name():
    Path("in").mkdir()
    onnx.save(onnx.load(models.mlp()), "in/m.onnx", save_as_external_data=True, location="w.bin")
    trtsmith.build(
        "in/m.onnx", "m.engine", batch=2, precision="fp32", save_onnx="out.onnx", targets=["sm86"]
    )
    Path("in/w.bin").unlink()
    x = models.random(2, 16)
    assert (
        models.error(
            models.reference("out.onnx", x=x)["y"], models.reference("model.onnx", x=x)["y"]
        )
        == 0
    )
    with pytest.raises(InputError, match=r"w\.bin' is missing"):
        trtsmith.export("in/m.onnx", "again.onnx", batch=2)


def test_unrelated_axes_that_share_a_name_are_independent():
    model = models.proto("(float[N,3,T] x) => (float[N,3,T] y) { y = Relu(x) }")
    for axis in model.graph.input[0].type.tensor_type.shape.dim[::2]:
        axis.dim_param = "?"
    onnx.save(model, source := "model.onnx")
    result = trtsmith.build(source, "m.engine", shapes={"x": "1:2:4,3,8:16:32"}, targets=["sm86"])
    assert {case.shapes["x"] for case in result.verification.cases} >= {(1, 3, 8), (4, 3, 32)}


HALVING = """(float[1,1,H,W] x) => (float[1,1,H,W] y) {
    small = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  big = Resize(small, , twice)
    y = Add(big, x)
}"""


def test_sizes_that_the_network_cannot_take_are_reported_with_their_node():
    source = models.save(HALVING, twice=np.float32([1, 1, 2, 2]))
    found = trtsmith.export(source, "out.onnx", shapes={"x": "1,1,8:16:32,8:16:32"}).verification
    assert "y_node" in found.notes[0]
    assert [case.label for case in found.cases] == ["opt", "min", "max", "between", *[ORDERS] * 2]
    with pytest.raises(InputError, match=r"min shape.*\(1, 1, 7, 8\).*y_node"):
        trtsmith.export(source, "out.onnx", shapes={"x": "1,1,7:16:32,8"})


def test_old_opsets_and_initializers_listed_as_inputs():
    model = models.proto(
        "(float[2,4] x, float[4,4] w) => (float[2,4] y) { y = MatMul(x, w) }", 8, w=np.eye(4)
    )
    model.ir_version = 3
    onnx.save(model, "old.onnx")
    for precision in ("fp16", "bf16", "int8-weights"):
        result = trtsmith.export("old.onnx", "out.onnx", precision=precision)
        assert [spec.name for spec in result.inputs] == ["x"]
        onnx.checker.check_model("out.onnx", full_check=True)


def test_weights_outside_the_models_folder_are_never_read():
    onnx.save(onnx.load(models.mlp()), "m.onnx", save_as_external_data=True, location="w.bin")
    model = onnx.load("m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            entry.value = "../w.bin"
    Path("in").mkdir()
    Path("in/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its own folder"):
        trtsmith.export("in/m.onnx", "out.onnx", batch=2)


@pytest.mark.parametrize("opset", range(7, 13))
def test_old_opsets_build_with_the_same_outputs(opset):
    text = """(float[N,3,4,4] x) => (float[N,3,2,2] y) {
        s = Softmax<axis=1>(x)  y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(s) }"""
    source, x = models.save(text, opset=opset), models.random(3, 3, 4, 4)
    trtsmith.build(source, "m.engine", batch=3, save_onnx="m.onnx", targets=["sm86"])
    assert models.error(trtsmith.load("m.onnx")(x)["y"], models.reference(source, x=x)["y"]) < 2e-3


def test_a_split_sequence_survives_tidying_before_opset_18():
    text = """(float[2,16] x) => (float[2,8] y) {
        s = SplitToSequence<axis=1>(x, n)  y = SequenceAt(s, i)
    }"""
    assert trtsmith.export(models.save(text, n=8, i=1), "out.onnx").verification.error == 0


def test_a_state_with_the_batch_on_its_second_axis_takes_real_data():
    source = models.save("(float[N,4] x, float[1,N,4] h) => (float[1,N,4] y) { y = Add(x, h) }")
    data = {"x": models.random(6, 4), "h": models.random(1, 6, 4)}
    assert trtsmith.export(
        source, "out.onnx", shapes={"x": "1:2:8,4"}, data=data
    ).verification.passed


def moved(name, place):
    Path(place).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(Path(name).rename(place).absolute())


LINKS = {
    "cache": lambda: (moved("in/m.onnx", "blobs/1"), moved("in/w.bin", "blobs/2")),
    "weights": lambda: moved("in/w.bin", "in/sub/w"),
    "graph": lambda: moved("in/m.onnx", "disk/m"),
    "graph alone": lambda: (moved("in/m.onnx", "disk/m"), Path("in/w.bin").rename("disk/w.bin")),
    "folder": lambda: moved("in", "disk/in"),
    "hard": lambda: Path("copy").hardlink_to("in/w.bin"),
}


@pytest.mark.parametrize("links", LINKS)
def test_weights_behind_links_are_read(links):
    Path("in").mkdir()
    onnx.save(onnx.load(models.mlp()), "in/m.onnx", save_as_external_data=True, location="w.bin")
    LINKS[links]()
    options = {"batch": 2, "precision": "fp32", "save_onnx": "out.onnx", "targets": ["sm86"]}
    trtsmith.build("in/m.onnx", "m.engine", **options)
    expected = models.reference("model.onnx", x=(x := models.random(2, 16)))["y"]
    for path in ("in/m.onnx", "out.onnx"):
        assert models.error(trtsmith.load(path)(x)["y"], expected) < 1e-6


def test_a_link_to_an_engine_finds_its_manifest():
    trtsmith.build(models.mlp(), "built/m.engine", batch="1:2:4", targets=["sm86"])
    Path("latest.engine").symlink_to("built/m.engine")
    assert trtsmith.package("latest.engine", "repo").max_batch_size == 4


def test_a_view_of_an_external_weight_does_not_stop_the_graph_from_being_written():
    weight = models.random(64, 64)
    model = models.proto("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=weight)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin")
    graph = read_model(Path("m.onnx"))
    view = graph.graph.initializers["w"].const_value.numpy().reshape(-1)
    written = onnx.load_model_from_string(serialise(graph)).graph.initializer[0]
    assert written.raw_data == view.tobytes() == weight.tobytes()
