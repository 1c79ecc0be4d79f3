"""Padded plans give true shapes: on the stand-in driver, and with `gpu` on a real one."""

import json
import sys

import models
import numpy as np
import pytest
import stand_in_tensorrt
from stand_in_arrays import StandInLibrary, fetch

import trtsmith
from trtsmith.errors import ExecutionError

BOUND = 8


def sparse(count):
    x = np.zeros(12, np.float32)
    x[np.random.default_rng(count).permutation(12)[:count]] = np.arange(count) + 1
    return x.reshape(3, 4)


def assert_found(outputs, x):
    np.testing.assert_equal(outputs, {"at": np.array(x.nonzero()), "values": x[x != 0], "y": -x})
    assert list(outputs) == ["at", "values", "y"]


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("padded")
    source = models.save(
        """(float[3,4] x) => (int64[2,K] at, float[K] values, float[3,4] y) {
            at = NonZero(x)  rows = Transpose(at)  values = GatherND(x, rows)  y = Neg(x) }""",
        folder / "m.onnx",
    )
    options = dict(data={"x": sparse(5)}, bound=BOUND, precision="fp32")
    stand_in_tensorrt.build(source, folder / "m.engine", **options)
    return folder / "m.engine"


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def engine(request, padded):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    with trtsmith.load(padded) as loaded:
        yield loaded


def test_the_manifest_records_the_padding(padded):
    manifest = json.loads(padded.with_name("m.engine.json").read_text())
    assert [(each["name"], each["shape"]) for each in manifest["outputs"]] == [("at", [2, None]), ("values", [None]), ("y", [3, 4])]  # fmt: skip
    assert manifest["bounds"] == {"at_node": BOUND}
    assert {"output": "at", "axis": 1, "size": "at/true_size_of_axis_1"} in manifest["padded"]


def test_calls_and_map_give_true_shapes(engine):
    assert [spec.shape for spec in engine.outputs] == [(2, None), (None,), (3, 4)]
    batches = [sparse(count) for count in (3, 0, BOUND, 1, 5, 2)]
    for x, outputs in zip(batches, list(engine.map(batches)), strict=True):
        assert_found(outputs, x)
        assert_found(engine(x), x)


def test_passing_the_bound_is_an_error_and_the_engine_stays_usable(engine):
    results = engine.map(map(sparse, (2, 9, 10, 3)))
    assert_found(next(results), sparse(2))
    with pytest.raises(ExecutionError, match=r"'at_node' gives 9 or more entries.*room for 8"):
        next(results)
    abandoned = engine.map(map(sparse, (2, 9)))
    next(abandoned)
    abandoned.close()
    assert_found(engine(sparse(4)), sparse(4))


def test_a_plan_without_its_manifest_is_trimmed_too(padded, stand_in, tmp_path):
    (bare := tmp_path / "bare.engine").write_bytes(padded.read_bytes())
    with trtsmith.load(bare) as engine:
        assert_found(engine(sparse(3)), sparse(3))


def assert_true_on_the_gpu(engine, send, receive):
    counts = 3, 0, BOUND, 1, 1
    results = [engine(send(sparse(count))) for count in counts]
    with pytest.raises(ExecutionError, match="larger --bound"):
        engine(send(sparse(9)))
    for count, outputs in zip(counts, results, strict=True):
        assert_found(receive(outputs), sparse(count))


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_gpu_arrays_get_true_shapes_on_the_stand_in(padded, stand_in, monkeypatch, name):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setitem(sys.modules, name, library := StandInLibrary(stand_in.driver))
    with trtsmith.load(padded) as engine:
        assert_true_on_the_gpu(engine, lambda x: library.send({"x": x}), fetch)


@pytest.mark.gpu
def test_tensors_get_true_shapes(padded):
    torch = pytest.importorskip("torch")
    with trtsmith.load(padded) as engine:
        assert_true_on_the_gpu(
            engine,
            lambda x: torch.from_numpy(x).cuda(),
            lambda outputs: {name: each.cpu().numpy() for name, each in outputs.items()},
        )


@pytest.mark.parametrize("name", ["given.onnx", pytest.param("m.engine", marks=pytest.mark.gpu)])
def test_run_and_verify_see_true_shapes(padded, name):
    data = {"x": sparse(4)}
    assert trtsmith.verify(padded.with_name("m.onnx"), padded.with_name(name), data=data).passed
    trtsmith.run(padded.with_name(name), data=data, output="out.npz")
    assert_found(dict(np.load("out.npz")), data["x"])
