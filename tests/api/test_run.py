"""How `run` and `map` join outputs, and what `run` writes."""

import os
import zipfile
from pathlib import Path

import models
import numpy as np
import pytest
from PIL import Image

import trtsmith
from trtsmith import InputError


def with_state(batch, stated=None):
    return models.save(
        f"""(float[{batch},3] x) => (float[{batch},3] y, float[{stated or f"2,{batch},3"}] h) {{
            y = Neg(x)  a = Unsqueeze(x, zero)  b = Unsqueeze(y, zero)  h = Concat<axis=0>(a, b) }}""",
        zero=[0],
    )


def folder(*arrays):
    Path("in").mkdir()
    for index, array in enumerate(arrays):
        np.save(f"in/{index}.npy", array)
    return "in"


@pytest.mark.parametrize("sizes", [(2, 2, 2), (1, 1), (3, 2, 1), (5,)])
@pytest.mark.parametrize(
    ("batch", "stated"), [("N", None), ("N", "A,B,C"), ("?", None), (1, None), (2, None), (3, None)]
)
def test_a_state_is_joined_on_its_batch_axis(batch, stated, sizes):
    parts = [models.random(size, 3, seed=seed) for seed, size in enumerate(sizes)]
    x = np.concatenate(parts)
    arrays = trtsmith.run(with_state(batch, stated), folder(*parts), independent=True).arrays
    np.testing.assert_array_equal(arrays["y"], -x)
    np.testing.assert_array_equal(arrays["h"], [x, -x])
    assert arrays["source_files"].tolist() == [
        f"{index}.npy" for index, size in enumerate(sizes) for _ in range(size)
    ]
    with trtsmith.load("model.onnx") as model:
        (whole,) = model.map([x], independent=True)
    np.testing.assert_array_equal(whole["h"], [x, -x])


@pytest.mark.parametrize("batch", ["1:2:4", "1:1:2"])
def test_a_joined_state_serves_as_a_reference(batch):
    data = folder(*(models.random(3, 3, seed=seed) for seed in range(3)))
    trtsmith.run(with_state("N"), data, "out.npz")
    result = trtsmith.export("model.onnx", "m.onnx", batch=batch, data=data, reference="out.npz")
    assert (result.verification.real_samples, result.verification.error) == (9, 0)


def positives(batch):
    return models.save(
        f"""(float[{batch},3] x) => (float[K] y) {{
            f = Reshape(x, flat)  c = Greater(f, zero)  y = Compress<axis=0>(f, c) }}""",
        flat=[-1],
        zero=0.0,
    )


def test_an_output_with_no_batch_axis_keeps_its_rank_by_file():
    data = folder(np.float32([[1, 0, 0]]), np.float32([[2, 3, 0], [0, 0, 0]]))
    arrays = trtsmith.run(positives(1), data).arrays
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "y/0.npy": [1],
        "y/1.npy/0": [2, 3],
        "y/1.npy/1": [],
        "source_files": ["0.npy", "1.npy", "1.npy"],
    }


def test_what_padding_may_have_added_to_is_refused():
    with pytest.raises(InputError, match="No axis of output 'y' is the batch"):
        trtsmith.run(positives(2), np.ones((3, 3)), independent=True)
    with trtsmith.load(positives(1)) as model, pytest.raises(InputError, match="No axis"):
        next(model.map([np.ones((2, 3))]))


def test_a_summary_of_the_batch_is_not_joined_because_its_size_matches():
    text = "(float[N,3] x) => (float[3] y) { y = ReduceMax<axes=[0], keepdims=0>(x) }"
    arrays = trtsmith.run(models.save(text), [np.eye(3), 2 * np.eye(3)]).arrays
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "y/0": [1, 1, 1],
        "y/1": [2, 2, 2],
    }


def test_fixed_results_of_single_samples_are_stacked():
    source = models.save("(float[1,3] x) => (float[3] y) { y = Squeeze(x) }")
    np.testing.assert_array_equal(trtsmith.run(source, x := models.random(4, 3)).arrays["y"], x)


def test_images_that_share_a_padded_batch_keep_their_own_rows():
    Path("in").mkdir()
    for index in range(3):
        Image.new("L", (2, 2), 10 * index).save(f"in/{index}.png")
    text = "(uint8[2,1,2,2] x) => (uint8[1,2,2,2] y) { y = Transpose<perm=[1,0,2,3]>(x) }"
    arrays = trtsmith.run(models.save(text), "in", independent=True).arrays
    assert arrays["y"][0, :, 0, 0].tolist() == [0, 10, 20]
    assert arrays["source_files"].tolist() == ["0.png", "1.png", "2.png"]


@pytest.mark.parametrize("name", ["results", "results.v2", "results.NPZ"])
def test_a_name_that_promises_no_other_format_gets_an_npz(name):
    trtsmith.run(with_state("N"), x := models.random(2, 3), name)
    np.testing.assert_array_equal(np.load(name)["y"], -x)


def test_odd_names_stay_inside_the_archive():
    model = models.proto("(float[N,T] x) => (float[N,T] y) { y = Neg(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "../up"
    Path("m.onnx").write_bytes(model.SerializeToString())
    np.save(os.fsdecode(folder(np.ones((1, 2))).encode() + b"/\xe9.npy"), np.ones((1, 3)))
    trtsmith.run("m.onnx", "in", "out.npz")
    assert zipfile.ZipFile("out.npz").namelist()[:2] == [
        "%2E%2E/up/0.npy.npy",
        "%2E%2E/up/\\udce9.npy.npy",
    ]
    trtsmith.run("m.onnx", "in/0.npy", "out.npz")
    shapes = {"x": "1,2"}
    result = trtsmith.export(
        "m.onnx", "g.onnx", shapes=shapes, data="in/0.npy", reference="out.npz"
    )
    assert result.verification.error == 0
