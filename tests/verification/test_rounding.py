"""What measured rounding excuses: in rows, and under a task that the model states."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import Spoilt, judged, recorded
from models import error, random, reference, save

import trtsmith
from trtsmith.formats.options.criteria import Criteria, Metric
from trtsmith.graph.tidy import tidy
from trtsmith.runtime.onnxruntime.runner import open_onnx
from trtsmith.verification import excuses, without_source
from trtsmith.verification.advice import way_to_accept
from trtsmith.verification.agreements import Agreement
from trtsmith.verification.cases import SAMPLES, Call, Case
from trtsmith.verification.compare import Difference
from trtsmith.verification.counting import Counted
from trtsmith.verification.figures import measure
from trtsmith.verification.roundings import rounded_runs
from trtsmith.verification.scales import Scales
from trtsmith.verification.stored import StoredSamples, few_cases, read_samples, write_samples

TOKENS = "(float[N,64,16] x) => (float[N,64,32] y) { y = MatMul(x, w) }"


def scale_row(row, factor):
    def spoil(_, outputs):
        outputs["y"][:, row] *= factor

    return spoil


@settings(max_examples=15)
@given(st.integers(0, 63), st.sampled_from([0.008, 0.02, 0.05]), st.sampled_from([None, 0.03]))
def test_one_wrong_token_cannot_hide_among_many(row, size, tolerance):
    data = random(6, 64, 16)
    data[:, row] *= 1.2 * np.sqrt(16) / np.linalg.norm(data[:, row], axis=-1, keepdims=True)
    path = save(TOKENS, w=np.eye(16, 32) * 1.001)
    found = judged(path, scale_row(row, 1 + size), batch="1:2:4", data=data, tolerance=tolerance)
    assert found.error < 0.01 and found.passed == (size < (tolerance or 0.01))
    assert found.passed or "one of its rows" in found.first_miss()


def test_a_row_may_be_as_far_off_as_rounding_moves_rows():
    """In the first row, the result is what is left of two large numbers."""
    data, weights = random(6, 64, 16), random(16, 32)
    data[:, 0, :2], weights[1] = 200.3, -weights[0]
    options = {"batch": "1:2:4", "data": data}
    assert judged(save(TOKENS, w=weights), scale_row(0, 1.04), **options).passed


def test_rows_are_not_judged_in_8_bits():
    options = {"batch": "1:2:4", "data": random(6, 64, 16), "precision": "int8-weights"}
    assert judged(save(TOKENS, w=random(16, 32)), scale_row(3, 1.04), **options).passed


@pytest.mark.parametrize(("shape", "partial"), [("32", False), ("4,32", True)])
def test_stored_samples_are_partial_where_rows_may_need_a_measure_of_rounding(shape, partial):
    path = save(f"(float[1,{shape}] x) => (float[1,{shape}] y) {{ y = Neg(x) }}")
    built = recorded(path)
    write_samples(StoredSamples(built), few_cases(built), file := Path("m.samples"))
    assert read_samples(file, built.profiles).reference.partial == partial


def moved(path, **inputs):
    run = rounded_runs(lambda: tidy(ir.load(path)))
    expected = reference(path, **inputs)["y"]
    return max(error(run(Call(inputs, {}), seed)["y"], expected) for seed in range(3))


def test_rounding_does_not_move_what_positions_are_computed_from():
    text = """(float[N,T,8] x) => (float[N,T,8] y) {
        s = Shape<start=1, end=2>(x)  t = Squeeze(s)  n = Range(zero, t, one)  f = Cast<to=1>(n)
        p = Mul(f, third)  c = Cast<to=7>(p)  e = Gather(table, c)  y = Add(x, e) }"""
    path = save(text, zero=np.int64(0), one=np.int64(1), third=0.33334, table=random(16, 8))
    assert 1e-4 < moved(path, x=random(1, 40, 8)) < 1e-3


@pytest.mark.parametrize("terms", [16, 512, 4096])
def test_rounding_grows_with_a_sums_terms_as_a_16_bit_sums_error_does(terms):
    x, weights = random(8, terms), random(terms, 64, seed=1)
    path = save(f"(float[N,{terms}] x) => (float[N,64] y) {{ y = MatMul(x, w) }}", w=weights)
    a, b = (each.astype(np.float16).astype(np.float32) for each in (x, weights))
    total = np.zeros((8, 64), np.float16)
    for start in range(0, terms, 16):
        total = np.float16(total + a[:, start : start + 16] @ b[start : start + 16])
    assert 0.4 < error(total, x @ weights) / moved(path, x=x) < 1.2


def classifier(text, **weights):
    model = onnx.load(path := save(text, **weights))
    onnx.helper.set_model_props(model, {"task": "classify", "names": "[]"})
    onnx.save(model, path)
    return path


def touchy_classifier(count, offset=100):
    """Its class is plain to see, but its other logits are what is left of two large numbers."""
    data, weights = random(count, 16), random(16, 10, seed=1) / 4
    data[:, :2] += offset
    data[:, 2], weights[1], weights[2] = 5, -weights[0], np.arange(10) == 0
    path = classifier(
        "(float[N,16] x) => (float[N,10] logits) { logits = MatMul(x, w) }", w=weights
    )
    return path, {"batch": "1:2:4", "data": data}


def scaled(factor):
    return lambda _, outputs: outputs.update(logits=outputs["logits"] * np.float32(factor))


def test_a_stated_task_decides_where_enough_answers_hold_and_rounding_explains_the_error():
    path, options = touchy_classifier(30, 300)
    found = judged(path, scaled(1.02), **options)
    assert found.passed and found.by_output()[0].tolerance is None
    assert "error 2.00e-02; 30 of 30 answers are unchanged (at least 90.4% " in found.in_words()


@settings(max_examples=12)
@given(st.sampled_from([8, 30]), st.sampled_from([0, 300]), st.floats(1, 1.08))
def test_the_default_is_its_number_typed_unless_the_task_decides_in_its_place(
    count, offset, factor
):
    path, options = touchy_classifier(count, offset)
    usual, *typed = (
        judged(path, scaled(factor), **options, tolerance=x) for x in (None, 0.01, 0.03, 0.1)
    )
    passes = [each.passed for each in typed]
    assert passes == sorted(passes) and all(each.by_output()[0].tolerance for each in typed)
    if usual.by_output()[0].tolerance is None:
        assert usual.passed and usual.counts["logits"].unchanged >= 30
    else:
        assert usual.in_words() == typed[0].in_words()


@pytest.mark.parametrize(
    ("count", "offset", "factor", "more"),
    [
        (29, 300, 1.02, {}),
        (30, 300, 1.02, {"tolerance": 0.01}),
        (30, 300, 1.02, {"precision": "fp32"}),
        (30, 0, 1.02, {}),
        (30, 3000, 1.06, {}),
    ],
)
def test_a_stated_task_excuses_nothing_else(count, offset, factor, more):
    path, options = touchy_classifier(count, offset)
    assert "misses the tolerance" in judged(path, scaled(factor), **options, **more).first_miss()


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.02, False)])
def test_a_changed_answer_takes_the_excuse_away_and_nothing_else(factor, passes):
    path, options = touchy_classifier(30, 300)
    data = options["data"]
    logits = reference(path, x=data[:1])["logits"][0]
    data[0, 2] += logits[1:].max() + 0.02 - logits[0]  # The first sample is a close call.

    def lower_the_first_class(_, outputs):
        outputs["logits"][:, 0] -= 0.04
        outputs["logits"] *= factor

    found = judged(path, lower_the_first_class, **options)
    assert found.passed == passes and "29 of 30 answers" in found.in_words()


@pytest.mark.parametrize(("changed", "passes"), [(0, True), (1, True), (3, False)])
def test_an_excuse_takes_whole_answers_and_not_only_most_of_their_parts(changed, passes):
    """Each of 64 samples has 100 letters, of which one at most is wrong."""
    bound = Agreement(Metric("text", 0.99), ["y"], lambda *_: {"": (0, 100)}, [{}] * 64, True)
    rows = [((index, 0), {"": (int(index < changed), 100)}) for index in range(64)]
    missed = Difference("y", False, _excuse=lambda: Difference("y", True))
    cases = [Case(SAMPLES, [Call({}, {})])]
    (found,) = excuses.excused(cases, [missed], Counted(bound, [rows], is_real=True))
    assert found.passed == passes


@settings(max_examples=12)
@given(st.sampled_from([1, 3, 4]), st.sampled_from([1.0, 1.012]))
def test_answers_at_other_sizes_do_not_excuse_a_larger_error_at_one(size, elsewhere):
    path, options = touchy_classifier(64, 300)

    def spoil(_, outputs):
        outputs["logits"] *= 1.03 if len(outputs["logits"]) == size else elsewhere

    assert judged(path, scaled(1.03), **options).passed
    found = judged(path, spoil, **options)
    assert "misses the tolerance" in found.first_miss() and "64 of 64" in found.in_words()


def close_calls(changed):
    """Make the second class win in so many samples of 64, by a change far within the tolerance."""
    data = np.abs(random(64, 16)) / 100
    data[:, :2] = 1, 0.5
    data[:changed, 1] = 0.993
    path = classifier("(float[N,16] x) => (float[N,16] logits) { logits = Identity(x) }")

    def raise_the_second_class(_, outputs):
        outputs["logits"] = outputs["logits"] + np.float32(0.008) * (np.arange(16) == 1)

    return path, raise_the_second_class, data


@settings(max_examples=12)
@given(st.integers(0, 6), st.sampled_from([None, 0.01, 0.5]), st.sampled_from(["fp16", "bf16"]))
def test_answers_may_change_within_the_tolerance_only_as_chance_would(changed, tolerance, kind):
    """At 99%, three changes or more in 64 have a chance of 2.7%, and two or more of 13.5%."""
    path, spoil, data = close_calls(changed)
    found = judged(path, spoil, batch="1:2:4", data=data, tolerance=tolerance, precision=kind)
    assert found.error < 0.01 and found.counts["logits"].unchanged == 64 - changed
    assert found.passed == (changed < 3)
    assert found.passed or "misses its metric" in found.first_miss()
    assert found.passed or way_to_accept(found).endswith("--metric logits=top1:SHARE")


def test_a_named_metric_takes_the_place_of_the_stated_one():
    path, spoil, data = close_calls(6)
    assert judged(path, spoil, batch="1:2:4", data=data, metrics={"logits": "top1:0.9"}).passed


def test_the_search_mends_answers_that_a_large_offset_rounds_away():
    weights = np.vstack([np.full((1, 32), 1024), random(15, 32) / 8])
    data = random(64, 16, seed=1)
    data[:, 0] = 1
    path = classifier(
        "(float[N,16] x) => (float[N,32] logits) { logits = MatMul(x, w) }", w=weights
    )
    trtsmith.export(path, "m.onnx", precision="fp16", batch="1:2:4", data=data)
    found, expected = (reference(each, x=data)["logits"].argmax(1) for each in ("m.onnx", path))
    assert (found == expected).all()


def test_a_task_excuses_nothing_where_rounding_cannot_be_measured():
    path, options = touchy_classifier(30, 300)
    built = recorded(path, **options)
    built = replace(built, outputs=replace(built.outputs, rounded_runs=lambda *_: None))
    assert not built.check(Spoilt(open_onnx(path, "cpu"), scaled(1.02)), 0.01).passed


def test_one_rounding_that_cannot_run_leaves_the_others_to_judge():
    path = save(TOKENS, w=random(16, 32))
    built = recorded(path, batch="1:2:4", data=random(6, 64, 16))
    runs = built.outputs.rounded_runs
    judge = replace(built.outputs, rounded_runs=lambda c, seed: runs(c, seed) if seed else None)
    found = replace(built, outputs=judge).check(
        Spoilt(open_onnx(path, "cpu"), scale_row(3, 1.04)), 0.01
    )
    assert "one of its rows" in found.first_miss()


def test_a_miss_that_only_rounding_could_explain_is_partial_where_that_cannot_be_measured():
    path = save(TOKENS, w=random(16, 32))
    built = recorded(path, batch="1:2:4", data=random(6, 64, 16))
    built = replace(built, outputs=replace(built.outputs, rounded_runs=None))
    right, wrong = (
        built.check(Spoilt(open_onnx(path, "cpu"), scale_row(3, factor)), 0.01)
        for factor in (1.004, 1.04)
    )
    assert right.passed and not right.partial
    assert "a partial check" in wrong.in_words() and "could not be measured" in wrong.notes[-1]


@pytest.mark.parametrize("name", ["input", "images"])
def test_rows_are_judged_against_a_frameworks_model_too(name):
    torch = pytest.importorskip("torch")
    layer, gains = torch.nn.Linear(16, 32, bias=False), np.ones((64, 1))
    gains[3] = 1.04
    text = (
        f"(float[N,64,16] {name}) => (float[N,64,32] y) {{ p = MatMul({name}, w)  y = Mul(p, g) }}"
    )
    wrong = save(text, w=layer.weight.detach().numpy().T, g=gains)
    options = {"batch": "1:2:4", "data": random(6, 64, 16), "tolerance": 0.01, "locate": False}
    (found,) = trtsmith.verify(layer, wrong, **options).candidates
    assert "one of its rows" in found.verification.first_miss()


def test_steadiness_is_judged_against_a_frameworks_model_too():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(16, 32, bias=False)
    text = """(float[N,16] x) => (float[N,32] y) {
        p = MatMul(x, w)  n = Shape<end=1>(x)  g = Slice(gains, zero, n)  y = Mul(p, g) }"""
    gains = np.r_[1, np.full(19999, 1.008)][:, None]
    wrong = save(text, w=layer.weight.detach().numpy().T, gains=gains, zero=[0])
    options = {"batch": "1:2:20000", "data": random(6, 16), "tolerance": 0.01, "locate": False}
    (found,) = trtsmith.verify(layer, wrong, **options).candidates
    assert "off the same sample" in found.verification.first_miss()


@pytest.mark.parametrize(("inputs", "k"), [("a,,,k", [24, 24]), ("a,,k", [0.6, 0.6])])
def test_rows_are_judged_however_a_resize_is_spelt(inputs, k):
    text = f"(float[N,3,40,40] x) => (float[N,4,24,24] y) {{ a = Conv(x, w)  y = Resize<axes=[2,3]>({inputs}) }}"
    path = save(text, opset=18, w=random(4, 3, 1, 1), k=k)

    def spoil(_, outputs):
        outputs["y"][:, 1, 3] *= 1.04

    found = judged(path, spoil, batch="1:2:4", data=random(6, 3, 40, 40))
    assert "one of its rows" in found.first_miss()


@pytest.mark.parametrize("route", ["i = ArgMax<axis=2>(s)", "v, i = TopK(s, one)"])
def test_rows_and_sizes_are_judged_however_experts_are_chosen(route):
    text = f"""(float[N,64,8] x) => (float[N,64,8] y) {{
        s = MatMul(x, r)  {route}  e = Gather(t, i)  f = Squeeze(e, two)  y = Add(x, f) }}"""
    path, data = save(text, r=np.eye(8, 2), t=random(2, 8), one=[1], two=[2]), random(3, 64, 8)
    data[..., 0], data[..., 1] = np.sign(data[..., 0]), 0

    def when_alone(inputs, outputs):
        outputs["y"] *= 1.005 if len(inputs["x"]) == 1 else 1

    for spoil, miss in (scale_row(5, 1.04), "one of its rows"), (when_alone, "in a batch of 1"):
        assert miss in judged(path, spoil, batch="1:2:8", data=data).first_miss()


def test_ranked_rows_that_tie_may_swap_in_a_batch_of_another_size():
    text = """(float[N,12] s, float[N,12,8] x) => (float[N,6,8] y) {
        v, i = TopK(s, six)  j = Unsqueeze(i, two)  y = GatherND<batch_dims=1>(x, j) }"""
    scores = np.tile(np.float32([9, 8.96875, 7, 6, 5, 4, 3, 2, 1, 0, 0, 0]), (3, 1))
    options = {"batch": "1:2:8", "data": {"s": scores, "x": random(3, 12, 8)}}

    def swap_when_alone(rows):
        def spoil(inputs, outputs):
            if len(inputs["x"]) == 1:
                outputs["y"][:, rows] = outputs["y"][:, rows[::-1]]

        return judged(save(text, six=[6], two=[2]), spoil, **options)

    assert swap_when_alone([0, 1]).passed and not swap_when_alone([2, 3]).passed


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ('y = Einsum<equation="nk,kd->nd">(x, w)', (2048, 64)),
        ('y = Einsum<equation="...k, dk">(x, w)', (64, 2048)),
        ("y = Gemm<transB=1>(x, w)", (64, 2048)),
        ("t = Gemm<transA=1, transB=1>(w, x)  y = Transpose(t)", (2048, 64)),
        ("a = Transpose(x)  t = MatMul(w, a)  y = Transpose(t)", (64, 2048)),
        ("a = Unsqueeze(x, two)  t = Conv(a, w)  y = Squeeze(t, two)", (64, 2048, 1)),
        ("a = Unsqueeze(x, two)  t = ConvTranspose(a, w)  y = Squeeze(t, two)", (2048, 64, 1)),
    ],
)
def test_rounding_is_alike_however_a_sum_is_spelt(nodes, shape):
    def of(nodes, shape):
        text = f"(float[N,2048] x) => (float[N,64] y) {{ {nodes} }}"
        return moved(save(text, w=random(*shape, seed=1), two=[2]), x=random(8, 2048))

    assert 0.8 < of(nodes, shape) / of("y = MatMul(x, w)", (2048, 64)) < 1.25


@pytest.mark.parametrize("width", [4096, 131_080, 300_000])
def test_a_row_is_measured_whole_however_long_it_is(width):
    found = (expected := 2 * random(2, 3, width)).copy()
    found[1, 1, -8:] += 1
    rows = measure(found, expected, Scales(1.0)).row_errors
    assert rows == pytest.approx([0, error(found[1, 1], expected[1, 1])], rel=1e-3)


@pytest.mark.parametrize("batch", ["1:2:4", "4"])
def test_copies_of_a_sample_count_once(batch):
    path, options = touchy_classifier(3, 300)
    found = judged(path, scaled(1.02), batch=batch, data=np.tile(options["data"], (12, 1)))
    assert not found.passed and found.counts["logits"].samples == 3


def test_sequences_that_only_begin_alike_are_no_copies():
    text = "(float[4,8] x) => (float[1,32] y) { y = Reshape(x, s) }"
    data = random(20, 4, 8)
    data[:, 0] = 1
    found = judged(
        save(text, s=[1, 32]), lambda *_: None, data=[*data, *data], metrics={"y": "top1"}
    )
    assert found.counts["y"].samples == 20


def test_auto_holds_a_result_to_the_rules_of_its_own_precision():
    """FP16 rounds away most of one row, which is added to a large number."""
    text = """(float[N,64,16] x) => (float[N,64,16] y) {
        a = MatMul(x, w)  b = Add(a, big)  c = Relu(b)  d = Sub(c, big)  y = MatMul(d, w) }"""
    path = save(text, w=random(16, 16) / 4, big=128.0 * (np.arange(64) == 3)[:, None])
    options = {"batch": "1:2:4", "data": random(6, 64, 16)}
    trtsmith.build(path, "m.engine", precision="auto", save_onnx="m.onnx", **options)
    assert trtsmith.verify(path, "m.onnx", **options).passed


def test_a_tolerance_for_one_output_leaves_the_stored_one_of_the_others():
    path = save("(float[N,16] x) => (float[N,16] y, float[N,16] z) { y = Neg(x)  z = Abs(x) }")
    built = recorded(path, batch="1:2:4")

    def passes(excused, **given):
        graph = Spoilt(open_onnx(path, "cpu"), lambda _, out: out.update(y=out["y"] * 1.02))
        graph.precision, stored = "fp16", StoredSamples(built, 0.03, excused)
        return without_source.check(graph, path, stored, Criteria(given))[0].passed

    for excused in [], ["y"]:
        assert passes(excused) and passes(excused, z=0.5) and not passes(excused, y=0.01)


def test_stored_data_keeps_the_room_that_the_task_gave():
    path, options = touchy_classifier(32, 300)
    built = trtsmith.build(path, "m.engine", store_samples="data", save_onnx="m.onnx", **options)
    assert built.verification.error > 0.01 and built.mix.narrow_share == 1
    stored = read_samples(Path("m.engine.samples"), built.profiles)
    assert 0.01 < stored.tolerance < 0.15 and stored.excused == ["logits"]
    with open_onnx(Path("m.onnx"), "cpu") as graph:
        found, _ = without_source.check(graph, Path("m.engine"), stored, Criteria())
    assert found.passed and found.partial and found.error > 0.01
