"""Engines on a GPU. Tests that take `device` also run on the stand-in driver, which is no run."""

import concurrent.futures
import gc
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import models
import numpy as np
import psutil
import pytest
import stand_in_tensorrt
from models import error, random, reference
from pairs import assert_right, pair

import trtsmith
from trtsmith import InputError
from trtsmith.runtime import host_copies
from trtsmith.runtime.cuda import check, driver, find_gpu, primary_context


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")


@pytest.fixture
def engine(plan, device):
    with trtsmith.load(plan) as loaded:
        yield loaded


@pytest.fixture
def gpu_engine(plan):
    with trtsmith.load(plan) as loaded:
        yield loaded


def gpu_memory():
    """The use of the whole GPU, so tests that call this must have it to themselves."""
    with primary_context(0):
        check(driver.cuCtxSynchronize())
        status, free, total = driver.cuMemGetInfo()
    assert not status
    return total - free


@pytest.mark.parametrize("graphs", [0, 2, 16])
def test_later_calls_never_change_earlier_results(plan, device, graphs):
    shapes = [(4, 64), (1, 1), (3, 7), (8, 200_000), (5, 150_001), (2, 9)] * 3
    inputs = [pair(*shape, seed) for seed, shape in enumerate(shapes + sorted(shapes))]
    with trtsmith.load(plan, cuda_graphs=graphs) as engine:
        results = [engine(each) for each in inputs]
    for outputs, each in zip(results, inputs, strict=True):
        assert_right(outputs, each)


def test_untidy_arrays_give_the_same_result(engine):
    inputs = pair(8, 100_000)
    for untidy in (
        np.asfortranarray,
        np.float64,
        lambda x: x.repeat(2, 1)[:, ::2],
        lambda x: x.astype(">f4"),
    ):
        assert_right(engine({name: untidy(x) for name, x in inputs.items()}), inputs)


def test_bad_calls_name_their_fault_and_leave_the_engine_usable(engine):
    for inputs, words in [
        (pair(9), "axis 0 of input 'a' is 9, but must be 1 to 8"),
        ({"a": random(4, 64), "c": random(4, 64)}, "missing 'b'; unknown 'c'"),
        ({"a": random(3, 5), "b": random(2, 5)}, "cannot take the shapes"),
        ({"a": random(64), "b": random(64)}, "needs 2 axes"),
        (random(4, 64), "Pass them by name"),
    ]:
        with pytest.raises(InputError, match=words):
            engine(inputs)
        assert_right(engine(pair()), pair())
    engine.close()
    with pytest.raises(InputError, match="closed"):
        engine(pair())


def test_threads_get_their_own_results(engine):
    def work(seed):
        inputs = pair(1 + seed % 4, 64, seed)
        assert_right(engine(inputs) if seed % 5 else next(engine.map([inputs])), inputs)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(work, range(800)))) == 800


@pytest.mark.gpu
def test_torch_tensors_stay_on_the_gpu_and_follow_their_stream(gpu_engine):
    torch = pytest.importorskip("torch")
    streams = [torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()]
    for turn in range(30):
        with torch.cuda.stream(streams[turn % 3]):
            inputs = {name: torch.zeros(4, 64, device="cuda") for name in "ab"}
            torch.cuda._sleep(5_000_000)  # An unordered call would read the zeros.
            for tensor in inputs.values():
                tensor.normal_()
            outputs = gpu_engine(inputs)
            assert outputs["sum"].is_cuda
            assert_right(outputs, inputs)


@pytest.mark.gpu
def test_repeated_torch_calls_keep_their_results_and_their_checks(gpu_engine):
    torch = pytest.importorskip("torch")
    inputs, kept = {name: torch.empty(4, 64, device="cuda") for name in "ab"}, []
    for turn in range(40):
        for tensor in inputs.values():
            tensor.normal_()
        outputs = gpu_engine(inputs)
        assert_right(outputs, inputs)
        if turn % 10 == 9:
            kept.append((outputs, {name: tensor.clone() for name, tensor in inputs.items()}))
    for outputs, snapshot in kept:
        assert_right(outputs, snapshot)
    with pytest.raises(InputError, match="unknown 'c'"):
        gpu_engine({"a": inputs["a"], "c": inputs["b"]})
    assert_right(gpu_engine(pair()), pair())
    gpu_engine.close()
    with pytest.raises(InputError, match="closed"):
        gpu_engine(inputs)


@pytest.mark.gpu
def test_untidy_and_mixed_gpu_arrays(gpu_engine):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    inputs = pair()
    a = torch.from_numpy(inputs["a"]).cuda()
    unaligned = torch.cat([a.new_zeros(1), a.flatten()])[1:].view(4, 64)
    firsts = a.double(), a.T.contiguous().T, unaligned, a.clone().requires_grad_()
    for first, second, _ in itertools.product(
        firsts, (inputs["b"], cupy.asarray(inputs["b"])), range(4)
    ):
        assert_right(
            {k: v.cpu().numpy() for k, v in gpu_engine({"a": first, "b": second}).items()}, inputs
        )


@pytest.mark.gpu
def test_cupy_arrays(gpu_engine):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        for seed in range(12):
            inputs = {name: cupy.asarray(x) for name, x in pair(seed=seed).items()}
            outputs = gpu_engine(inputs)
            assert isinstance(outputs["sum"], cupy.ndarray)
            assert_right(outputs, inputs)


@pytest.mark.gpu
def test_any_dlpack_array(gpu_engine):
    torch = pytest.importorskip("torch")

    class Foreign:
        def __init__(self, array):
            tensor = torch.from_numpy(array).cuda()
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    outputs = gpu_engine({name: Foreign(x) for name, x in pair().items()})
    gpu_engine.close()
    assert_right({name: torch.from_dlpack(x).cpu().numpy() for name, x in outputs.items()}, pair())


@pytest.mark.parametrize("pinned", [False, True])
def test_map_keeps_the_order_though_the_caller_refills_one_buffer(engine, pinned):
    make = engine.pinned if pinned else lambda shape: np.empty(shape, np.float32)
    buffers, drawn = {name: make((8, 200_000)) for name in "ab"}, []

    def batches():
        for index in range(20):
            drawn.append(index)
            buffers["a"][:], buffers["b"][:] = index, 0.5
            yield buffers

    for index, outputs in enumerate(engine.map(batches())):
        assert (outputs["sum"] == index + 0.5).all()
        assert len(drawn) <= index + 4
    assert index == 19


def test_arrays_that_are_sent_in_parts_arrive_whole(engine, monkeypatch):
    for name in ("LEAST_SHARE", "MOST_SHARE", "LEAST_PART"):
        monkeypatch.setattr(host_copies, name, getattr(host_copies, name) // 32)
    values = np.random.default_rng(0).random((6, 2, 7, 199_999), np.float32)
    results = engine.map({"a": a, "b": b} for a, b in values)
    for (a, b), outputs in zip(values, results, strict=True):
        assert np.array_equal(outputs["sum"], a + b)


def test_map_survives_an_error_and_an_early_break(engine):
    delivered = []
    with pytest.raises(InputError, match="axis 1"):
        delivered.extend(engine.map([pair(seed=0), pair(seed=1), pair(1, 200_001), pair()]))
    assert len(delivered) == 2
    assert_right(delivered[1], pair(seed=1))
    next(suspended := engine.map(itertools.repeat(pair())))
    assert_right(engine(pair(seed=3)), pair(seed=3))
    engine.close()
    suspended.close()


@pytest.mark.gpu
def test_run_splits_a_long_array(cli, plan):
    np.savez("data.npz", **pair(21))
    cli("run", plan, "--data", "data.npz", "-o", "out.npz", gpu=True)
    assert_right(dict(np.load("out.npz")), pair(21))


def test_an_engine_without_a_manifest_loads_and_a_cut_one_is_refused(plan, device):
    shutil.copy(plan, "bare.plan")
    with trtsmith.load("bare.plan") as engine:
        assert engine.precision == "unknown"
        assert_right(engine(pair()), pair())
    Path("cut.plan").write_bytes(plan.read_bytes()[:2000])
    with pytest.raises(trtsmith.InputError, match="cut off: it has 2000 of"):
        trtsmith.load("cut.plan")


def test_a_damaged_kernel_cache_costs_only_time(plan, device):
    with trtsmith.load(plan) as engine:
        engine(pair())
    entries = list(Path(os.environ["TRTSMITH_CACHE"], "kernels").glob("*.bin"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-50] + bytes(50))
    with trtsmith.load(plan) as engine:
        assert_right(engine(pair()), pair())


@pytest.mark.gpu
def test_the_runtime_needs_no_framework_and_exits_cleanly_unclosed(plan):
    code = f"""
import logging, sys, threading, numpy, trtsmith
logging.getLogger("trtsmith.runtime.stalls").disabled = True
x = numpy.ones((8, 200000), "float32")
engine = trtsmith.load({str(plan)!r})
kept = engine(dict(a=x, b=x))

def after_the_main_thread():
    threading.main_thread().join()
    print(engine(dict(a=x, b=x))["sum"].mean(), {{"torch", "pycuda", "onnx"}} & set(sys.modules))

threading.Thread(target=after_the_main_thread).start()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2.0 set()\n", "")


@pytest.fixture(scope="module")
def reflecting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reflecting")
    source, plan = models.reflecting(folder / "m.onnx"), folder / "m.engine"
    result = stand_in_tensorrt.build(source, plan, shapes={"x": "1:2:4,3,8:32:96,8:32:96"})
    assert result.verification.engine_executed == (find_gpu() is not None)
    return source, plan


def test_reflect_padding_is_right_at_every_size(reflecting, device):
    source, plan = reflecting
    with trtsmith.load(plan) as engine:
        for batch, height, width in [(1, 8, 96), (3, 95, 9), (2, 33, 64), (4, 96, 96)] * 3:
            x = random(batch, 3, height, width, seed=height)
            assert error(engine(x)["y"], reference(source, x=x)["y"]) < 2e-3


@pytest.fixture(scope="module")
def integers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("integers")
    source = models.save(
        """(int64[N,4] i, bool[N,4] keep, int64 other) => (int64[N,4] y, bool[N,4] big) {
            y = Where(keep, i, other)  big = Greater(i, other)
        }""",
        folder / "m.onnx",
    )
    stand_in_tensorrt.build(source, folder / "m.engine", batch="1:2:4", exact_budget=0)
    return source, folder / "m.engine"


def test_scalars_integers_and_booleans(integers, device):
    source, plan = integers
    inputs = {
        "i": np.arange(12).reshape(3, 4) + 2**40,
        "keep": random(3, 4) > 0,
        "other": np.array(2**40 + 5),
    }
    with trtsmith.load(plan) as engine:
        np.testing.assert_equal(engine(inputs), reference(source, **inputs))


@pytest.mark.gpu
def test_bench_separates_device_time_and_names_layers(cli):
    trtsmith.build(models.residual_cnn(), "m.engine", batch=4)
    command = "bench", "model.onnx", "m.engine", "--layers", "--seconds", "0.1"
    on_cpu, row = cli(*command, "--json", gpu=True).json["rows"]
    assert on_cpu["device"] is None
    assert row["device"]["median_ms"] > 0
    assert (row["precision"], "TensorRT" in row["ran_on"], row["error"] < 1e-2) == (
        "fp16",
        True,
        True,
    )
    assert {"a_node", "c_node", "y_node"} <= {n for layer in row["layers"] for n in layer["nodes"]}


@pytest.mark.gpu
def test_tuning_records_every_decision():
    result = trtsmith.build(models.residual_cnn(), "m.engine", batch=4, tune=True)
    trials = {trial.option: trial for trial in result.trials}
    assert all(trial.device_ms for trial in result.trials)
    assert ("channel-padding" in result.rewrites) != trials["without channel-padding"].kept
    assert result.verification.engine_executed


@pytest.mark.alone
@pytest.mark.gpu
def test_10000_calls_with_changing_shapes_leave_memory_flat():
    trtsmith.build(models.attention(), "m.engine", shapes={"ids": "1:4:8,4:8:16"})
    shapes = list(itertools.product(range(1, 9), (5, 8, 16)))  # More than the cache holds.
    picks = np.random.default_rng(0).integers(len(shapes), size=11_000)
    inputs = [
        {"ids": np.arange(n * t).reshape(n, t) % 50, "mask": np.ones((n, t), int)}
        for n, t in shapes
    ]
    expected = [reference("model.onnx", **each)["y"] for each in inputs]
    with trtsmith.load("m.engine") as engine:
        for call, pick in enumerate(picks):
            if call == 1000:
                before = psutil.Process().memory_info().rss, gpu_memory()
            assert error(engine(inputs[pick])["y"], expected[pick]) < 1e-2
        growth = np.subtract((psutil.Process().memory_info().rss, gpu_memory()), before) / 2**20
    print(f"growth over 10,000 calls: host {growth[0]:.1f} MiB, GPU {growth[1]:.1f} MiB")
    assert growth.max() <= 4


@pytest.mark.alone
@pytest.mark.gpu
def test_closing_frees_what_was_taken(plan):
    inputs, use = pair(8, 200_000), []
    for _ in range(12):
        with trtsmith.load(plan) as engine:
            assert len(list(engine.map([inputs] * 6))) == 6
        gc.collect()
        use.append((psutil.Process().memory_info().rss, gpu_memory()))
    host, gpu = np.subtract(use[-1], use[3]) / 2**20
    assert host < 32  # Each load takes about 150 MiB of pinned memory, and 75 on the GPU.
    assert gpu <= 4
