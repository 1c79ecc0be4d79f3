"""What holds of every verdict."""

import json
from pathlib import Path

import models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import Spoilt, judged, recorded
from models import random, save

import trtsmith
from trtsmith.runtime.onnxruntime.runner import open_onnx
from trtsmith.verification.counting import lower_bound
from trtsmith.verification.stored import StoredSamples, few_cases, read_samples, write_samples

few = settings(max_examples=20)
seeds, sizes = st.integers(0, 99), st.sampled_from([1e-4, 1e-3, 4e-3, 0.02, 0.08, 0.5])
SPELLINGS = {
    "values": ["y = Identity(l)", "n = Neg(l)  y = Neg(n)"],
    "softmax": ["y = Softmax(l)", "p = LogSoftmax(l)  y = Exp(p)"],
    "sigmoid": ["y = Sigmoid(l)", "n = Neg(l)  e = Exp(n)  d = Add(e, one)  y = Reciprocal(d)"],
}
heads = st.sampled_from(sorted(SPELLINGS))


def model(body, seed, width=10, name="x"):
    text = f"(float[N,12,16] {name}) => (float[N,12,{width}] y) {{ l = MatMul({name}, w)  {body} }}"
    return save(text, w=random(16, width, seed=seed), one=1.0)


def fault(size, place=None):
    """Scale the outputs' values by noise: everywhere, or at one place of the batch."""

    def spoil(_, outputs):
        rows = outputs["y"][slice(None) if place is None else slice(place, place + 1)]
        rows *= 1 + random(*rows.shape[1:], seed=7, scale=size)

    return spoil


@few
@given(heads, seeds, sizes)
def test_a_larger_tolerance_never_refuses_more_and_the_default_is_its_number(head, seed, size):
    path = model(SPELLINGS[head][0], seed)
    tolerances = 1e-3, 5e-3, None, 0.01, 0.02, 0.1, 0.3
    passes = [judged(path, fault(size), batch="1:2:4", tolerance=x).passed for x in tolerances]
    assert passes == sorted(passes) and passes[2] == passes[3]


@few
@given(heads, seeds, sizes, st.sampled_from(["masked_features", "pred_boxes", "input_ids"]))
def test_neither_a_name_nor_a_spelling_changes_a_verdict(head, seed, size, name):
    usual, other = SPELLINGS[head]
    first = judged(model(usual, seed), fault(size), batch="1:2:4")
    second = judged(model(other, seed, name=name), fault(size), batch="1:2:4")
    assert first.passed == second.passed and first.error == pytest.approx(second.error, rel=0.01)


@few
@given(st.integers(2, 7), st.sampled_from([0.005, 0.02, 0.08]))
def test_the_count_of_labels_gives_no_slack(labels, size):
    text = f"""(float[N,12,16] x) => (float[N,12,32] y, float[N,12,{labels}] tags) {{
        y = MatMul(x, w)  l = MatMul(y, v)  tags = Sigmoid(l) }}"""
    path = save(text, w=random(16, 32, scale=0.25), v=random(32, labels, scale=0.25))
    found = judged(path, lambda _, out: out.update(y=out["y"] * (1 + size)), batch="1:2:4")
    assert found.passed == (size < 0.01)


@few
@given(
    heads,
    seeds,
    sizes,
    st.sampled_from([None, 0, 2, 5]),
    st.sampled_from(["2", "1:2:8"]),
    st.booleans(),
)
def test_stored_samples_give_the_builds_verdict_or_are_a_partial_check(
    head, seed, size, place, batch, real
):
    path = model(SPELLINGS[head][0], seed)
    reference = recorded(path, batch=batch, data=random(20, 12, 16) if real else None)
    write_samples(StoredSamples(reference), few_cases(reference), file := Path("m.samples"))
    stored = read_samples(file, reference.profiles).reference
    built, again = (
        r.check(Spoilt(open_onnx(path, "cpu"), fault(size, place)), 0.01)
        for r in (reference, stored)
    )
    assert again.partial or again.passed == built.passed
    assert ("a partial check" in again.in_words()) == (again.partial and again.passed)
    assert again.partial  # They hold no measure of rounding, which rows may need.


@few
@given(seeds, st.sampled_from(["1:2:4", "2:4:5"]), st.integers(0, 2), st.booleans())
def test_a_sample_agrees_with_itself_in_batches_of_other_sizes(seed, batch, which, is_engine):
    path, size = model("y = Identity(l)", seed), int(batch.split(":")[which])
    reference = recorded(path, batch=batch, data=random(8, 12, 16, seed=seed))

    def checked(factor, tolerance=0.01):
        def spoil(_, outputs):
            outputs["y"] *= factor if len(outputs["y"]) == size else 1

        runner = Spoilt(open_onnx(path, "cpu"), spoil)
        runner.is_engine = is_engine
        return reference.check(runner, tolerance)

    assert checked(1.0009).passed
    assert checked(1.005).passed == is_engine  # Its sums differ so much between sizes.
    assert "same sample in a batch of" in checked(1.04, 0.05).first_miss()


@few
@given(st.data(), st.integers(1, 50), st.sampled_from(["1", "4", "1:8:32", "2:3:64"]))
def test_each_real_sample_counts_once(data, count, batch):
    flipped = sorted(data.draw(st.sets(st.integers(0, count - 1), max_size=3)))
    x = np.float32(np.c_[3 + np.arange(count), np.ones(count), np.zeros(count)])
    x[flipped, 2] = 1
    text = "(float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }"
    old, new = (save(text, f"{k}.onnx", w=np.float32([[1, 0], [0, 1], [0, k]])) for k in (0, 99))
    result = trtsmith.verify(
        old, new, data=x, batch=batch, metrics={"y": "top1:0.92"}, locate=False
    )
    found = result.candidates[0].verification
    assert found.agreements["y"] == pytest.approx(1 - len(flipped) / count)
    assert (found.counts["y"].samples, found.counts["y"].unchanged) == (count, count - len(flipped))
    assert found.passed == (len(flipped) <= 0.08 * count)
    assert [each.sample for each in found.changed] == [f"sample {n}" for n in flipped]


@pytest.mark.parametrize(
    ("kept", "total", "bound"), [(64, 64, 0.9543), (299, 299, 0.99003), (18, 20, 0.7174), (0, 5, 0)]
)
def test_the_bound_is_clopper_and_pearsons(kept, total, bound):
    assert lower_bound(kept, total) == pytest.approx(bound, abs=1e-4)


@pytest.mark.parametrize("batch", ["16", "1:16:16"])
@pytest.mark.parametrize("shape", [(1,), (3,), (64,), (3, 8, 8)])
def test_a_quiet_sample_that_is_wholly_wrong_is_a_miss(batch, shape):
    data, axes = random(32, 4, *shape), ",".join(map(str, shape))
    data[9] /= 100
    path = save(
        f"(float[N,4,{axes}] x) => (float[N,{axes}] y) {{ y = ReduceMax<axes=[1], keepdims=0>(x) }}"
    )

    def negate(inputs, outputs):
        outputs["y"][np.abs(inputs["x"]).reshape(len(inputs["x"]), -1).max(1) < 0.1] *= -1

    assert not judged(path, negate, batch=batch, data=data, tolerance=0.01).passed


def test_a_quantized_source_hides_no_fault():
    text = "(float[N,64] x) => (float[N,64] y) { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(d, w) }"
    source, wrong = (
        save(text, f"{k}.onnx", w=random(64, 64) * k, s=0.4, z=np.int8(0)) for k in (1, 1.15)
    )
    assert not trtsmith.verify(source, wrong, batch="1:2:4", data=random(32, 64, seed=1)).passed


def classifier():
    scale = np.where(np.arange(64) < 2, 9, 1).astype("f4")  # Two loud features.
    text = "(float[N,64] x) => (float[N,100] logits) { logits = MatMul(x, w) }"
    return save(text, w=random(64, 100) / 8 / scale[:, None]), random(400, 64, seed=1) * scale


def test_in_8_bits_changed_answers_decide_where_the_task_is_stated_and_are_named_elsewhere():
    path, data = classifier()
    options = {"batch": "1:8:32", "precision": "int8", "data": data, "tolerance": 0.3}
    result = trtsmith.export(path, "q.onnx", **options)
    assert any(
        "of 100 answers are unchanged" in note and "logits=top1" in note for note in result.notes
    )
    stating = models.onnx.load(path)
    models.onnx.helper.set_model_props(stating, {"task": "classify", "names": "[]"})
    models.onnx.save(stating, path)
    with pytest.raises(trtsmith.ToleranceError, match="No part of the model can be in int8"):
        trtsmith.export(path, "q.onnx", **options)
    found = trtsmith.export(path, "h.onnx", **options | {"precision": "fp16"}).verification
    assert found.counts["logits"].samples == 64 and found.by_output()[0].tolerance == 0.3


def test_more_samples_are_used_where_answers_are_counted():
    path, data = classifier()
    found = trtsmith.verify(path, path, batch="1:8:8", data=data, metrics={"logits": "top1"})
    assert (
        "299 of 299 answers are unchanged (at least 99% of such answers, with 95% confidence)"
        in found.candidates[0].verification.in_words()
    )


def test_the_last_line_has_the_score_that_decides_where_the_count_is_not_that():
    text = "(float[N,1,32,32] x) => (float[N,1,32,32] y) { y = Add(x, shift) }"
    old, new = (models.save(text, path=f"{shift}.onnx", shift=shift) for shift in (0.0, 0.02))
    options = dict(batch=4, data=models.random(16, 1, 32, 32), metrics={"y": "dice"})
    found = trtsmith.verify(old, new, **options).candidates[0].verification
    assert found.passed and 0.98 < found.agreements["y"] < 1
    assert f"dice agreement is {found.agreements['y']:.2%}; 0 of 16 answers" in found.in_words()


def test_the_last_line_is_the_verdict_and_a_default_build_is_brief(cli):
    path, data = classifier()
    np.save("x.npy", data[:20])
    words = (
        "build",
        path,
        "-o",
        "m.engine",
        "--batch",
        "1:2:4",
        "--target",
        "sm86",
        "--exact-budget",
        0,
    )
    noise, real, long = cli(*words), cli(*words, "--data", "x.npy"), cli(*words, "--verbose")
    assert noise.stdout.splitlines()[-1].startswith("PASSED (graph only, noise only): ")
    assert real.stdout.splitlines()[-1].startswith(
        "PASSED (graph only): the graph ran on the CPU with 20 real"
    )
    assert len((noise.stdout + noise.stderr).splitlines()) <= 10 < len(long.stdout.splitlines())


def test_a_new_checkpoints_changed_answers_are_listed_and_not_shipped(cli):
    path, data = classifier()
    Path("data").mkdir()
    np.save("data/a.npy", data[:30])
    weights = models.onnx.numpy_helper.to_array(models.onnx.load(path).graph.initializer[0])
    text = "(float[N,64] x) => (float[N,100] logits) { logits = MatMul(x, w) }"
    new = save(text, "new.onnx", w=weights * (1 + random(64, 100, seed=5, scale=0.2)))
    words = "verify", path, new, "--data", "data", "--batch", 8, "--metric", "logits=top1"
    before, after = (
        models.reference(each, x=data[:30])["logits"].argmax(1) for each in (path, new)
    )
    names = [f"sample {n} of 'a.npy'" for n in np.flatnonzero(before != after)]
    found = cli(*words, "--json", status=1).json["candidates"][0]["verification"]
    assert names and [each["sample"] for each in found["changed"]] == names
    printed = cli(*words, "--report", "r.html", status=1).stdout
    assert f"Changed: {names[0]}" in printed and printed.splitlines()[-1].startswith("FAILED: ")
    assert names[0].replace("'", "&#39;") in Path("r.html").read_text()
    options = {"batch": 8, "data": "data", "precision": "bf16", "metrics": {"logits": "top1:0.5"}}
    trtsmith.build(path, "m.engine", targets="sm86", **options)
    assert "a.npy" not in json.dumps(json.loads(Path("m.engine.json").read_text()))
