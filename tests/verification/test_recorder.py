"""Which shapes and samples are checked, and what that costs."""

import itertools
import subprocess
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import judged, recorded
from models import mlp, random, save

import trtsmith
from trtsmith.runtime.onnxruntime.runner import OnnxRunner


@pytest.mark.parametrize("sizes", ["2:16:64", "32:64:128"])
def test_independent_axes_are_checked_in_every_order(sizes):
    path = save(
        "(float[1,H,W] x, float[1,T] z) => (float[1,H,W] y, float[1,T] v) { y = Neg(x)  v = Neg(z) }"
    )
    cases = recorded(path, shapes={"x": f"1,{sizes},{sizes}", "z": f"1,{sizes}"}).cases
    lengths = np.array([(*case.shapes["x"][1:], case.shapes["z"][1]) for case in cases])
    for a, b in itertools.combinations(lengths.T, 2):
        assert set(np.sign(a - b)) == {-1, 0, 1}


def test_a_fault_only_where_height_exceeds_width_is_found():
    def spoil_portraits(inputs, outputs):
        if inputs["x"].shape[2] > inputs["x"].shape[3]:
            outputs["y"][..., -1] = 0

    path = save("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Neg(x) }")
    assert not judged(path, spoil_portraits, shapes={"x": "1:2:4,3,8:16:24,32:48:64"}).error
    assert not judged(path, spoil_portraits, shapes={"x": "1:2:4,3,8:16:40,32:48:64"}).passed


def test_samples_are_drawn_from_all_of_the_data_and_each_is_checked():
    data = random(1000, 16)
    data[:, 0] = np.arange(1000)
    reference = recorded(mlp(), batch="1:4:8", data=data)
    seen = {int(row[0]) for case in reference.cases for row in case.inputs["x"]}
    assert len(seen) == reference.real_samples == 299
    assert {index // 200 for index in seen} == set(range(5))


@pytest.fixture
def rows_run(monkeypatch):
    rows, call = [], OnnxRunner.__call__

    def counting(self, inputs):
        rows.append(len(inputs["x"]))
        return call(self, inputs)

    monkeypatch.setattr(OnnxRunner, "__call__", counting)
    return rows


def pictures(body):
    return save(f"(float[N,3,256,256] x) => (float[N,3,256,256] y) {{ {body} }}")


def test_large_batches_are_made_of_samples_that_ran_once(rows_run):
    reference = recorded(pictures("y = Neg(x)"), batch="1:8:64", data=random(12, 3, 256, 256))
    assert sum(rows_run) < 12 + 8
    largest = max(reference.cases, key=lambda case: case.size)
    assert largest.inputs["x"].shape[0] == 64
    assert all(np.array_equal(p.outputs["y"], -p.inputs["x"]) for p in largest.parts)


def test_samples_that_affect_each_other_run_together(rows_run):
    path = pictures("m = ReduceMean<axes=[0]>(x)  y = Sub(x, m)")
    reference = recorded(path, batch="2:4:16", data=random(4, 3, 256, 256))
    assert 16 in rows_run
    assert not reference.independent_samples


def test_the_last_sample_of_a_joined_batch_is_judged():
    def spoil_the_last(_, outputs):
        outputs["y"][63:] *= 1.1

    found = judged(pictures("y = Neg(x)"), spoil_the_last, batch="1:8:64")
    assert "(64, 3, 256, 256): in sample 63" in found.first_miss()


@pytest.mark.parametrize("size", [1, 3, 4, 8])
def test_a_classifiers_least_sure_sample_is_tried_at_every_size(size):
    logits = random(40, 2) + np.float32([40, 0])
    logits[37] = 1, 0

    def swap_close_ones(inputs, outputs):
        if len(inputs["x"]) == size and inputs["x"][-1, 0] == 1:
            outputs["y"][-1] = outputs["y"][-1, ::-1]

    path = save("(float[N,2] x) => (float[N,2] y) { y = Softmax(x) }")
    assert f"({size}, 2)" in judged(path, swap_close_ones, batch="1:4:8", data=logits).first_miss()


def test_a_range_that_cannot_fit_is_refused_before_it_runs(monkeypatch, rows_run):
    memory = psutil.virtual_memory()._replace(available=1 << 30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(trtsmith.InputError, match=r"1 GiB are free.*Lower the range's maximum"):
        recorded(pictures("y = Neg(x)"), batch="1:2:1024")
    assert not rows_run


def test_verifying_takes_under_six_bytes_for_each_byte_of_the_largest_input():
    save(
        "(float[N,3,1024,1024] x) => (float[N,3,1024,1024] y) { y = Conv<pads=[1,1,1,1]>(x, w) }",
        w=random(3, 3, 3, 3, scale=0.2),
    )
    script = """
import resource, trtsmith
for batch in (1, "1:2:16"):
    trtsmith.export("model.onnx", "out.onnx", batch=batch, precision="fp16")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    one, sixteen = map(int, printed.split())
    assert (sixteen - one) * 1024 < 6 * 15 * 3 * 1024 * 1024 * 4


def test_a_graph_in_fp32_is_tried_at_all_of_the_ranges_shapes_and_few_samples_sizes():
    path = save("(float[N,L] x) => (float[N,L] y) { y = Neg(x) }")
    data = [{"x": random(1, length)} for length in range(41, 53)]
    reference = recorded(path, shapes={"x": "1,8:32:64"}, data=data)
    whole, few = (
        {case.shapes["x"][1] for case in each.cases}
        for each in (reference, reference.one_of_each_shape())
    )
    assert whole >= set(range(41, 53))
    assert {8, 32, 64, 41, 42, 43, 44} <= few
    assert len(few) < len(whole) - 4


def test_a_batch_of_many_texts_is_left_to_the_engine_and_no_sample_with_it():
    path = save("(int64[N,L] x) => (int64[N,L] y) { y = Neg(x) }")
    data = np.arange(40 * 64).reshape(40, 64)
    shapes = [{"x": "1:8:16,1:64:128"}, {"x": "1:256:256,1:64:64"}]
    reference = recorded(path, shapes=shapes, data=data)
    largest = next(case for case in reference.cases if case.shapes["x"] == (256, 64))
    answers = np.concatenate([part.outputs["y"] for part in largest.parts])
    assert np.array_equal(answers, -largest.inputs["x"]) and len(np.unique(answers[:, 0])) == 7
    on_cpu = reference.for_the_cpu()
    sizes = {case.shapes["x"] for case in on_cpu.cases}
    assert {(256, 1), (1, 64)} <= sizes and max(map(np.prod, sizes)) == 16 * 128
    whole = (case.inputs["x"] for case in on_cpu.cases if case.shapes["x"][1] == 64)
    assert {first for x in whole for first in x[:, 0]} == set(data[:, 0])
    assert "checked apart" in on_cpu.notes[-1]


def running_sum():
    """Axis 0 is time."""
    return save("(float[T,4] x) => (float[T,4] y) { y = CumSum(x, zero) }", zero=0)


@settings(max_examples=15)
@given(st.lists(st.integers(2, 40), min_size=1, max_size=5), st.booleans())
def test_rows_that_affect_each_other_are_checked_in_the_calls_that_they_came_in(lengths, stacked):
    calls = [random(lengths[0] if stacked else n, 4, seed=i) for i, n in enumerate(lengths)]

    def spoil_the_last(inputs, outputs):
        outputs["y"] *= 1 + np.array_equal(inputs["x"], calls[-1])

    options = {"shapes": {"x": "1:8:40,4"}, "data": np.stack(calls) if stacked else calls}
    found = judged(running_sum(), spoil_the_last, **options)
    assert not found.passed and found.real_samples == sum(map(len, calls))
    assert len(found.changed) == len(calls[-1])


def test_a_call_that_is_too_long_is_checked_in_stretches_that_keep_their_order():
    data = random(48, 4)
    ran = [c.inputs["x"] for c in recorded(running_sum(), batch="1:8:16", data=data).cases]
    assert all(any(np.array_equal(x, each) for x in ran) for each in np.split(data, 3))


@settings(max_examples=15)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=4), st.sampled_from(["1:1:8", "1:4:8"]))
def test_each_row_of_a_whole_call_runs_and_counts_once_whatever_the_ranges(lengths, short):
    calls = [random(n, 4, seed=i) for i, n in enumerate([*lengths, 12, 1])]
    options = {"shapes": [{"x": f"{short},4"}, {"x": "16:32:64,4"}], "data": calls}
    found = judged(running_sum(), lambda _, outputs: outputs["y"].fill(1e3), **options)
    assert found.real_samples == len(found.changed) == sum(map(len, calls))


def test_rows_are_counted_though_no_output_has_them():
    path = save("(float[N,4] x) => (int64[2,K] y) { r = Relu(x)  y = NonZero(r) }")
    assert recorded(path, batch="1:8:16", data=random(12, 4)).real_samples == 12


def test_rows_stay_apart_where_another_input_has_a_value_for_each():
    path = save(
        "(float[T,4] x, float[1] k) => (float[T,4] y) { s = CumSum(x, z)  y = Mul(s, k) }", z=0
    )
    data = {"x": random(6, 4), "k": random(6)}
    assert recorded(path, shapes={"x": "1:2:8,4"}, data=data).real_samples == 6


def test_a_value_for_each_row_in_one_array_leaves_the_other_calls_whole():
    path = save(
        "(float[T,4] x, float[1] k) => (float[T,4] y) { s = CumSum(x, z)  y = Mul(s, k) }", z=0
    )
    data = [{"x": random(6, 4), "k": random(6)}, {"x": random(5, 4, seed=1), "k": random(1)}]
    reference = recorded(path, shapes={"x": "1:2:8,4"}, data=data)
    assert reference.real_samples == 11
    assert any(np.array_equal(case.inputs["x"], data[1]["x"]) for case in reference.cases)


def test_a_bad_value_that_only_the_whole_call_reaches_is_refused():
    data = random(40, 4).astype(np.float64)
    data[-1, 0] = 1e300
    options = {"shapes": {"x": "1:8:40,4"}, "data": data, "max_samples": 3}
    by_row = save("(float[T,4] x) => (float[T,4] y) { y = Neg(x) }")
    assert recorded(by_row, **options).real_samples == 3
    with pytest.raises(trtsmith.InputError, match=r"cannot hold the value 1e\+300"):
        recorded(running_sum(), **options)


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 6), st.integers(1, 3), st.booleans(), st.booleans())
def test_a_table_beside_the_batch_is_no_set_of_samples(batch, rows, calls, is_free, table_first):
    inputs = [f"float[{'N' if is_free else batch},3] x", f"float[{rows},3] t"]
    text = f"""({", ".join(inputs[:: -1 if table_first else 1])}) => (float[M,3] y) {{
        s = ReduceSum(t, zero)  y = Add(x, s)
    }}"""
    data = {"x": random(calls * batch, 3), "t": random(rows, 3, seed=1)}
    ranges = {"shapes": {"x": "1:2:4,3"}} if is_free else {}
    found = judged(save(text, zero=[0]), lambda *_: None, data=data, **ranges)
    assert found.passed
    assert found.real_samples == calls * batch or (table_first and not is_free)
