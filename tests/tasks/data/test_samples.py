import tracemalloc
from pathlib import Path

import models
import numpy as np
import pytest
from models import random

import trtsmith
from trtsmith import InputError
from trtsmith.core.arrays import conform
from trtsmith.core.shapes import parse_profiles, resolve_profiles
from trtsmith.core.tensors import TensorSpec
from trtsmith.graph.describe import input_specs
from trtsmith.graph.io import read_model
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.data.noise import Noise

X = random(5, 4)


def read(data, specs=None):
    specs = specs or [TensorSpec("x", "float32", ("N", 4))]
    return list(
        Dataset(data).samples(specs, resolve_profiles(specs, parse_profiles({"x": "1:2:4,4"})))
    )


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(np.float64), X.astype(">f4")])
def test_every_container_gives_the_same_samples(array):
    np.save("a.npy", array)
    np.savez("b.npz", x=array, labels=np.arange(5))
    np.savez_compressed("c.npz", array)
    Path("样本 folder").mkdir()
    for index, row in enumerate(array):
        np.save(f"样本 folder/{index}.npy", row)
    Path("样本 folder/Thumbs.db").write_text("stray")
    for data in (
        "a.npy",
        "b.npz",
        "c.npz",
        "样本 folder",
        array,
        {"x": array},
        iter([array[:2], array[2:]]),
    ):
        np.testing.assert_array_equal(np.concatenate([s["x"] for s in read(data)]), X)


def test_an_input_without_a_batch_axis_is_shared_or_given_per_sample():
    specs = [TensorSpec("x", "float32", ("N", 4)), TensorSpec("scale", "float32", ())]
    assert [s["scale"] for s in read({"x": X, "scale": 2.0}, specs)] == [2] * 5
    assert [s["scale"] for s in read({"x": X, "scale": np.arange(5)}, specs)] == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="'x' has 5, 'scale' has 3"):
        read({"x": X, "scale": np.arange(3)}, specs)


def test_bad_data_names_its_fault():
    np.savez("keys.npz", image=X, other=X)
    np.save("pickled.npy", np.array([{}]), allow_pickle=True)
    np.save("whole.npy", X)
    Path("cut.npy").write_bytes(Path("whole.npy").read_bytes()[:-9])
    Path("empty.npy").touch()
    for data, words in [
        ("keys.npz", "no array 'x'; it holds 'image', 'other'"),
        ("pickled.npy", "pickled"),
        ("cut.npy", "cut off"),
        ("empty.npy", "empty"),
        ("absent.npy", "does not exist"),
        (X.T, r"shape \(4, 5\), but the model takes \(samples, 4\)"),
        (X[:0], "no samples"),
    ]:
        with pytest.raises(InputError, match=words):
            read(data)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int32", 2**31), ("int64", 1.5), ("uint8", -1), ("float32", 1e300), ("bool", 2)],
)
def test_values_that_do_not_fit_are_refused(dtype, value):
    with pytest.raises(InputError, match="cannot hold"):
        conform(TensorSpec("x", dtype, (1,)), np.array([value]))


def test_noise_is_seeded_and_suits_ids_and_masks():
    model = read_model(models.attention())
    first, second = (
        Noise(input_specs(model), model).draw({"ids": (40, 9), "mask": (40, 9)}) for _ in "12"
    )
    np.testing.assert_array_equal(first["ids"], second["ids"])
    assert (first["ids"].min(), first["ids"].max()) == (0, 49)
    assert set(first["mask"].sum(1)) == set(range(1, 10))


def test_noise_turns_positive_for_a_model_that_needs_it():
    source = models.save("(float[2,8] x) => (float[2,8] y) { y = Log(x) }")
    cases = trtsmith.export(source, "out.onnx").verification.cases
    assert {case.outputs[0].nan for case in cases} == {0}


def test_calibration_memory_is_flat_in_the_number_of_samples():
    source = models.residual_cnn()

    def peak(count):
        np.savez_compressed("data.npz", x=random(count, 3, 16, 16))
        tracemalloc.start()
        trtsmith.export(
            source, "q.onnx", precision="int8", batch="1:4:8", data="data.npz", max_samples=64
        )
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(20)  # Imports and caches.
    assert peak(3000) < peak(300) + 1e6  # The further samples are 8 MB.
