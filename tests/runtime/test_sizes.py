"""Named sizes, and new shapes beside other threads' calls. Only the `gpu` tests run an engine."""

import concurrent.futures
import contextlib
import json
import shutil
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import models
import numpy as np
import pytest
import stand_in_tensorrt
from pairs import assert_right, pair
from stand_in_arrays import fetch
from stand_in_driver import Status

import trtsmith
from trtsmith import InputError, UnavailableError
from trtsmith.compile.plan import Plan, Toolchain
from trtsmith.errors import ExecutionError
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.optimize.kept_kernels import keep_kernels
from trtsmith.runtime import isolated, loaded_plan, stalls
from trtsmith.runtime.cuda import find_gpu

PATIENCE = 20  # Seconds. Only a test that fails waits so long.
SIZES = [(2, 10), (2, 20), (3, 5000), (2, 40), (5, 7)]


def call(engine, *shape, seed=0):
    assert_right(engine(inputs := pair(*shape, seed=seed)), inputs)


def told(caplog):
    return [record.getMessage() for record in caplog.records if record.name == stalls.log.name]


@pytest.fixture
def all_is_slow(monkeypatch):
    monkeypatch.setattr(loaded_plan, "_COMPILE_SECONDS", 0)


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool


@contextlib.contextmanager
def compiling_is_held(stand_in):
    """Keep each thread that compiles waiting. Yield a function that waits for one to arrive."""
    arrived, released = threading.Semaphore(0), threading.Event()

    def hold(_):
        arrived.release()
        released.wait(2 * PATIENCE)

    def await_one():
        assert arrived.acquire(timeout=PATIENCE)

    stand_in.while_compiling = hold
    try:
        yield await_one
    finally:
        released.set()


# Named sizes.


def test_named_sizes_leave_calls_and_map_nothing_to_do_but_replay(plan, stand_in, driver, library):
    with trtsmith.load(plan, sizes=SIZES) as engine:
        before, launches = stand_in.calls.copy(), driver.calls["cuGraphLaunch"]
        batches = [pair(*shape, seed=seed) for shape in SIZES for seed in range(3)]
        for inputs, outputs in zip(batches, engine.map(batches), strict=True):
            assert_right(outputs, inputs)
        for shape in SIZES:
            call(engine, *shape)
            assert_right(fetch(engine(library.send(pair(*shape)))), pair(*shape))
        assert stand_in.calls == before
        assert driver.calls["cuGraphLaunch"] - launches == 5 * len(SIZES)
    assert stand_in.calls["compile"] == len(SIZES)


def test_named_sizes_compile_side_by_side_and_are_stored(plan, stand_in, all_is_slow, caplog):
    together = threading.Barrier(3, timeout=PATIENCE)
    stand_in.while_compiling = lambda _: together.wait()
    with trtsmith.load(plan, sizes="2,10..60+10"), trtsmith.load(plan) as other:
        for columns in range(10, 61, 10):
            call(other, 2, columns)
    assert stand_in.calls["compile"] == 6
    assert not told(caplog)


def test_a_tensorrt_that_shares_no_cache_compiles_one_size_at_a_time(plan, stand_in, all_is_slow):
    loaded_plan.load_tensorrt("rtx").compiles_side_by_side, compilers = False, set()
    stand_in.while_compiling = lambda _: compilers.add(threading.get_ident())
    trtsmith.load(plan, sizes="2,10..60+10").close()
    assert (len(compilers), stand_in.calls["compile"]) == (1, 6)


@pytest.mark.parametrize("graphs", [0, 2])
def test_named_sizes_are_never_evicted_and_take_no_room_from_others(plan, stand_in, graphs):
    with trtsmith.load(plan, sizes=SIZES, cuda_graphs=graphs) as engine:
        for columns in range(100, 112):
            call(engine, 2, columns)
        assert len(stand_in.contexts) == 3 * len(SIZES) + len(engine.profiles)
        bound = stand_in.calls["infer_shapes"]
        for shape in SIZES:
            call(engine, *shape)
        assert stand_in.calls["infer_shapes"] == bound


@pytest.mark.parametrize(
    ("name", "after"),
    [("cuMemAlloc", 0), ("cuMemAlloc", 12), ("create_execution_context", 4)]
    + [("execute_async_v3", after) for after in (0, 9, 20)],
)
def test_a_load_whose_sizes_do_not_fit_in_memory_keeps_nothing(plan, driver, name, after):
    driver.fail(name, after=after)
    with pytest.raises((UnavailableError, ExecutionError)) as refusal:
        trtsmith.load(plan, sizes=SIZES)
    assert driver.leaks() == {}
    if name == "cuMemAlloc":  # TensorRT's log is one for all threads, so its words may be lost.
        refusal.match(r"out of memory.*sizes=\(\)")


def test_sizes_that_the_engine_cannot_take_are_refused(plan, driver):
    for sizes, words in [("9,5", "must be 1 to 8"), ("a=3,5;b=2,5", "cannot take the shapes")]:
        with pytest.raises(InputError, match=words):
            trtsmith.load(plan, sizes=sizes)
        assert driver.leaks() == {}


def test_an_onnx_file_checks_its_sizes_too():
    np.savez("data.npz", x=models.random(2, 16))
    assert trtsmith.run(models.mlp(), "data.npz", sizes="2/4,16").arrays["y"].shape[0] == 2
    with pytest.raises(InputError, match="axis 1 of input 'x' is 9"):
        trtsmith.run("model.onnx", "data.npz", sizes="2,9")


def test_an_engine_with_a_shape_input_says_that_sizes_cannot_help(stand_in, all_is_slow, caplog):
    graph = models.save("(float[12] x, int64[2] to) => (float[H,W] y) { y = Reshape(x, to) }")
    profile, values = {"x": [(12,) * 3], "to": [(2,) * 3]}, {"to": ([1, 2], [3, 4], [6, 12])}
    path = stand_in_tensorrt.pretend(graph, [profile], values=values)
    with trtsmith.load(path, sizes="12") as engine:
        assert "values of input 'to'" in caplog.text
        assert engine({"x": models.random(12), "to": (3, 4)})["y"].shape == (3, 4)
    assert ["warm the engine up" in words for words in told(caplog)] == [True]


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sized")
    source = models.save("(float[N,T] x) => (float[N,T] y) { y = Neg(x) }", folder / "m.onnx")
    options = {"shapes": {"x": "1:2:4,1:8:99"}, "precision": "fp32", "exact_budget": 0}
    return source, stand_in_tensorrt.build(source, folder / "m.engine", sizes="3,20/30", **options)


def test_a_build_verifies_and_records_its_sizes(sized):
    expected = [{"x": (3, 20)}, {"x": (3, 30)}]
    assert [c.shapes for c in sized[1].verification.cases if c.label == "listed"] == expected
    manifest = json.loads(Path(f"{sized[1].path}.json").read_text())
    assert manifest["sizes"] == [{"x": [3, 20]}, {"x": [3, 30]}]
    assert "--size 3,20/30" in " ".join(manifest["command"])


def test_a_build_refuses_a_size_outside_its_range(sized):
    with pytest.raises(InputError, match=r"size \{'x': \(5, 8\)\} cannot be used"):
        trtsmith.export(sized[0], "out.onnx", shapes={"x": "1:2:4,8"}, sizes="5,8")


@pytest.mark.parametrize(("sizes", "compiled"), [(None, 2), ((), 0), ("1,5", 1)])
def test_load_takes_the_recorded_sizes_unless_it_is_given_others(sized, stand_in, sizes, compiled):
    trtsmith.load(sized[1].path, sizes=sizes).close()
    assert stand_in.calls["compile"] == compiled


def test_verify_checks_the_recorded_sizes_and_tells_of_no_stall(
    sized, stand_in, no_child, all_is_slow, caplog
):
    for file in sized[1].path.parent.glob("m.engine*"):
        shutil.copy(file, file.name)
    (result,) = trtsmith.verify(sized[0], "m.engine").candidates
    listed = [case.shapes for case in result.verification.cases if case.label == "listed"]
    assert listed == [{"x": (3, 20)}, {"x": (3, 30)}]
    assert not told(caplog)


def test_a_build_leaves_the_kernels_of_its_sizes_or_says_why_not(
    sized, stand_in, driver, no_child, caplog
):
    path, toolchain = sized[1].path, Toolchain("rtx", "1", (), runs_here=True)
    plan = Plan(path, 0, sized[1].inputs, sized[1].outputs, sized[1].profiles, {})
    compiler = SimpleNamespace(
        spec=BuildSpec(sizes="3,20/30"),
        builder=SimpleNamespace(
            toolchain=toolchain, gpu=find_gpu(), load=lambda p: isolated.IsolatedEngine(p.path)
        ),
        model=SimpleNamespace(
            reference=SimpleNamespace(profiles=plan.profiles, independent_samples=True)
        ),
        width=1,
    )
    driver.fail("cuMemAlloc")
    keep_kernels(compiler, plan)
    assert "its sizes were not compiled ahead. The GPU is out of memory" in caplog.text
    keep_kernels(compiler, plan)
    assert stand_in.calls["compile"] == 2
    trtsmith.load(path).close()
    assert stand_in.calls["compile"] == 2


# A call that compiles.


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_a_call_that_compiles_is_told_once_and_one_that_only_loads_is_not(
    plan, stand_in, all_is_slow, caplog, threads, on_a_thread
):
    for _ in range(2):
        with trtsmith.load(plan) as engine:
            for shape in SIZES:
                if on_a_thread:
                    threads.submit(call, engine, *shape).result()
                else:
                    call(engine, *shape)
    (words,) = told(caplog)
    assert "--size" in words
    assert "sizes=[{'a': (2, 10), 'b': (2, 10)}]" in words


def test_with_one_thread_a_new_shape_runs_once_and_takes_nothing_more(plan, stand_in, driver):
    with trtsmith.load(plan) as engine:
        for shape in SIZES:
            call(engine, *shape)
        assert (stand_in.calls["execute_async_v3"], driver.calls["cuStreamCreate"]) == (5, 3)


@pytest.mark.parametrize("sent", [False, True])
def test_other_calls_go_on_while_a_new_shape_compiles(plan, stand_in, library, threads, sent):
    def new_shape():
        outputs = engine(library.send(pair(2, 9000)) if sent else pair(2, 9000))
        assert_right(fetch(outputs) if sent else outputs, pair(2, 9000))

    def known_shape():
        for seed in range(4):
            call(engine, 2, 10, seed=seed)
            assert_right(fetch(engine(library.send(pair(2, 10, seed)))), pair(2, 10, seed))
        assert len(list(engine.map([pair(2, 10)] * 4))) == 4

    with trtsmith.load(plan) as engine:
        call(engine, 2, 10)
        with compiling_is_held(stand_in) as await_one:
            slow = threads.submit(new_shape)
            await_one()
            threads.submit(known_shape).result(PATIENCE)
            assert not slow.done()
        slow.result()
        new_shape()
        known_shape()
        assert stand_in.driver.leaks()["graph"] >= 2  # They were only put off.


def test_the_loading_thread_steps_aside_too_once_another_has_called(
    plan, stand_in, library, threads
):
    with trtsmith.load(plan) as engine:
        engine(inputs := library.send(pair()))
        threads.submit(engine, inputs).result()  # On PyTorch, this takes the quickest path.
        stand_in.while_compiling = lambda _: threads.submit(call, engine).result(PATIENCE)
        call(engine, 2, 9)


def test_no_graph_is_captured_while_another_engine_compiles(plan, stand_in, driver, threads):
    with trtsmith.load(plan) as first, trtsmith.load(plan) as second:
        call(first, 2, 5)
        with compiling_is_held(stand_in) as await_one:
            slow = threads.submit(call, second, 2, 9)
            await_one()
            call(first, 2, 5)
            assert driver.calls["cuStreamBeginCapture"] == 0
        slow.result()
        call(first, 2, 5)
        assert driver.calls["cuStreamBeginCapture"] == driver.calls["cuGraphLaunch"] == 1


def test_new_shapes_compile_side_by_side_and_each_once(plan, stand_in, all_is_slow, threads):
    with trtsmith.load(plan) as engine:
        with compiling_is_held(stand_in) as await_one:
            calls = [threads.submit(call, engine, 2, n, seed=n) for n in (7, 7, 8, 9)]
            for _ in range(3):
                await_one()
        for each in calls:
            each.result()
    assert stand_in.calls["compile"] == stand_in.calls["create_execution_context"] == 3


def test_a_shape_that_was_compiled_aside_keeps_no_memory_of_its_own(plan, stand_in, threads):
    with trtsmith.load(plan, cuda_graphs=5) as engine:
        for columns in range(5, 25):
            threads.submit(call, engine, 2, columns).result()
        assert stand_in.driver.leaks()["device"] == 5  # One worker's scratch, inputs and outputs.
        assert stand_in.calls["create_execution_context"] == 5


def test_closing_waits_for_a_shape_that_is_compiling(plan, stand_in, driver, threads):
    engine = trtsmith.load(plan)
    with compiling_is_held(stand_in) as await_one:
        slow = threads.submit(call, engine, 2, 9)
        await_one()
        closing = threads.submit(engine.close)
        assert not concurrent.futures.wait([closing], 0.2).done
    closing.result()
    assert driver.leaks() == {}
    for late in (slow, threads.submit(call, engine, 2, 11)):
        with pytest.raises(InputError, match="closed"):
            late.result()


@pytest.mark.parametrize(
    ("name", "after"),
    [
        *(("cuMemAlloc", after) for after in range(6)),
        ("cuStreamCreate", 0),
        ("create_execution_context", 0),
        ("cuMemsetD8Async", 1),
        ("execute_async_v3", 0),
    ],
)
@pytest.mark.parametrize("status", ["OUT_OF_MEMORY", "INVALID_VALUE"])
def test_a_failure_aside_leaves_it_to_the_call(plan, driver, threads, caplog, name, after, status):
    caplog.set_level("INFO", "trtsmith")
    with trtsmith.load(plan) as engine:
        driver.fail(name, getattr(Status, f"CUDA_ERROR_{status}"), after)
        threads.submit(call, engine).result()
        assert "while other threads wait" in caplog.text
        assert driver.leaks()["device"] == 5


def test_bad_shapes_from_a_thread_are_refused_as_from_any(plan, stand_in, threads):
    with trtsmith.load(plan) as engine:
        unequal = {"a": models.random(3, 5), "b": models.random(2, 5)}
        for inputs, words in [(pair(9), "must be 1 to 8"), (unequal, "cannot take the shapes")]:
            with pytest.raises(InputError, match=words):
                threads.submit(engine, inputs).result()
        threads.submit(call, engine).result()


def test_unsized_outputs_survive_being_compiled_ahead_and_aside(stand_in, threads):
    graph = models.save("(float[N] x) => (int64[1,K] at) { at = NonZero(x) }")
    path = stand_in_tensorrt.pretend(graph, [{"x": [(1, 1, 9000)]}], unsized=("at",))
    with trtsmith.load(path, sizes="9000") as engine:
        for length in (9000, 800, 800, 800):
            found = threads.submit(engine, np.ones(length, np.float32)).result()["at"]
            np.testing.assert_equal(found, [np.arange(length)])


def call_from_many_threads(engine, shapes, calls):
    def work(seed):
        batches = [pair(*shapes[(seed * 7 + turn) % len(shapes)], seed) for turn in range(3)]
        results = map(engine, batches) if seed % 3 else engine.map(batches)
        for inputs, outputs in zip(batches, results, strict=True):
            assert_right(outputs, inputs)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, range(calls)))) == calls


@pytest.mark.parametrize("graphs", [0, 4, 16])
def test_threads_race_through_new_and_evicted_shapes(plan, stand_in, all_is_slow, graphs):
    stand_in.while_compiling, interval = lambda _: time.sleep(0.002), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with trtsmith.load(plan, cuda_graphs=graphs, sizes=SIZES[:2]) as engine:
            call_from_many_threads(engine, SIZES + [(1 + n % 8, 3 * n) for n in range(1, 40)], 90)
    finally:
        sys.setswitchinterval(interval)


# On a GPU. A convolution needs scratch memory, and kernels for each shape.


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    source, shapes = models.reflecting(folder / "m.onnx"), {"x": "1:2:4,3,8:32:96,8:32:96"}
    trtsmith.build(source, folder / "m.engine", shapes=shapes, sizes="2,3,16,16..64+16")
    return source, folder / "m.engine"


def seconds_of_a_right_call(source, engine, *shape):
    x, start = models.random(*shape), time.perf_counter()
    y, seconds = engine(x)["y"], time.perf_counter() - start
    assert models.error(y, models.reference(source, x=x)["y"]) < 2e-3
    return seconds


@pytest.mark.gpu
@pytest.mark.alone
def test_on_a_gpu_named_sizes_are_in_the_cache_and_never_stall(pictures, caplog):
    (source, plan), shapes = pictures, [(2, 3, 16, width) for width in (16, 32, 48, 64)]
    with trtsmith.load(plan, sizes=()) as engine:
        for shape in shapes:
            seconds_of_a_right_call(source, engine, *shape)
    assert not told(caplog)
    with trtsmith.load(plan) as engine:
        assert max(seconds_of_a_right_call(source, engine, *shape) for shape in shapes) < 0.05
        start = time.perf_counter()
        assert len(list(engine.map(models.random(*shape) for shape in shapes * 3))) == 12
        assert time.perf_counter() - start < 0.1


@pytest.mark.gpu
@pytest.mark.alone
def test_on_a_gpu_a_new_shape_is_right_and_holds_up_no_other_thread(pictures, threads):
    (source, plan), waits = pictures, []
    with trtsmith.load(plan) as engine:
        expected = engine(x := models.random(2, 3, 16, 16))["y"]
        shapes = [(3, 3, 41, 77), (1, 3, 90, 11), (4, 3, 23, 59)]
        new = [threads.submit(seconds_of_a_right_call, source, engine, *each) for each in shapes]
        while not waits or not all(each.done() for each in new):
            start = time.perf_counter()
            assert (engine(x)["y"] == expected).all()
            waits.append(time.perf_counter() - start)
        compiling = [each.result() for each in new]
        for shape in shapes * 3:  # Now from graphs, on the scratch memory that they were handed.
            seconds_of_a_right_call(source, engine, *shape)
    print(f"new shapes took {compiling} s, and another thread's longest call {max(waits):.3f} s")
    assert max(waits) < max(0.1, max(compiling) / 4)


@pytest.mark.gpu
def test_on_a_gpu_threads_race_through_new_and_evicted_shapes(plan):
    with trtsmith.load(plan, cuda_graphs=4, sizes=SIZES[:2]) as engine:
        call_from_many_threads(engine, SIZES + [(3, 11 * n) for n in range(1, 6)], 60)
