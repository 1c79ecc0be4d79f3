"""How an output is judged when the user names no metric."""

import numpy as np
import pytest
from judging import judged
from models import error, mlp, random, reference, save

import trtsmith

SAME = "(float[N,{0}] x) => (float[N,{0}] y) {{ y = Identity(x) }}"


def rounded(_, outputs):
    outputs.update({n: a.astype(np.float16).astype(a.dtype) for n, a in outputs.items()})


def only(verification):
    (output,) = verification.by_output()
    return output


def test_a_quiet_sample_cannot_hide_in_its_batch():
    data = random(32, 64)
    data[5] *= 0.005

    def silence_the_quiet(inputs, outputs):
        outputs["y"][np.abs(inputs["x"]).max(1) < 0.1] = 0

    path = save(SAME.format(64))
    found = judged(path, silence_the_quiet, batch="1:8:32", data=data)
    assert not found.passed
    assert found.error == pytest.approx(1)
    assert judged(path, rounded, batch="1:8:32", data=data).passed


def test_a_sample_that_underflows_in_fp16_is_kept_right():
    angles = np.arange(256)[:, None] * np.arange(64) * 2 * np.pi / 256
    path = save(
        """(float[N,256] x) => (float[N,64] y) {
            a = MatMul(x, cos)  b = MatMul(x, sin)  aa = Mul(a, a)  bb = Mul(b, b)
            p = Add(aa, bb)  y = Sqrt(p)
        }""",
        cos=np.cos(angles) / 256,
        sin=np.sin(angles) / 256,
    )
    data = random(32, 256, scale=0.2)
    data[5] *= 0.005
    result = trtsmith.export(path, "out.onnx", batch="1:8:32", data=data, precision="fp16")
    with trtsmith.load("out.onnx") as model:
        assert error(model({"x": data[5:6]})["y"], reference(path, x=data[5:6])["y"]) < 1e-2
    assert result.mix.narrow_share > 0.9


def test_a_blank_sample_is_judged_against_the_others_scale():
    data = random(8, 64)
    data[3] = 0

    def offset(size):
        return lambda _, outputs: outputs.update(y=outputs["y"] + np.float32(size))

    path = save(SAME.format(64))
    found = judged(path, offset(1e-4), batch="1:4:8", data=data)
    assert found.passed
    assert found.error == pytest.approx(1e-4, rel=0.2)
    assert not judged(path, offset(0.1), batch="1:4:8", data=data).passed


@pytest.mark.parametrize("shape", [(12, 300), (3, 12, 300), (3, 300, 12)])
def test_small_scores_beside_large_boxes_count_on_any_axis(shape):
    axis = shape.index(12) + 1
    data = np.random.default_rng(0).random((4, *shape), np.float32)
    np.moveaxis(data, axis, 0)[:4] *= 640

    def lose_the_scores(_, outputs):
        np.moveaxis(outputs["y"], axis, 0)[4:] = 0

    path = save(SAME.format(",".join(map(str, shape))))
    assert "small channels" in judged(path, lose_the_scores, batch="1:2:4", data=data).first_miss()
    assert judged(path, rounded, batch="1:2:4", data=data).passed


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [(256,), (4, 256)])
def test_channels_at_the_edge_of_a_relu_may_be_tipped_by_rounding(seed, shape):
    data = random(16, *shape, seed=seed) + 1
    data[..., :4] = -np.abs(data[..., :4])
    data[0, ..., :4] = -1e-3, 1e-3, -1e-4, 1e-4

    def off(size, channels=slice(None)):
        def spoil(inputs, outputs):
            moved = np.maximum(inputs["x"] + random(*shape, seed=7, scale=size), 0)
            outputs["y"][..., channels] = moved[..., channels]

        return spoil

    path = save(SAME.format(",".join(map(str, shape))).replace("Identity", "Relu"))
    assert judged(path, off(4e-3), batch="1:2:4", data=data).passed
    found = judged(path, off(0.03, slice(4)), batch="1:2:4", data=data)
    assert found.error < 1e-2 and "small channels" in found.first_miss()


@pytest.mark.parametrize("spoilt", [None, "scores", "labels"])
def test_scores_and_labels_that_are_mostly_zero_do_not_hide_in_the_rounding_of_boxes(spoilt):
    data = np.random.default_rng(0).random((8, 50, 6), np.float32)
    data[..., :4], data[:, 5:, 4], data[..., 5] = 640 * data[..., :4], 0, 0

    def spoil(_, outputs):
        outputs["y"][..., :4] += random(50, 4)
        outputs["y"][..., 4] *= 0.8 if spoilt == "scores" else 1
        outputs["y"][:, 0, 5] = spoilt == "labels"

    found = judged(save(SAME.format("50,6")), spoil, batch="1:2:4", data=data)
    assert "small channels" in found.first_miss() if spoilt else found.passed


def test_an_offset_that_all_logits_share_hides_nothing():
    data = random(8, 500) * 2 - 100

    def shuffle_some(_, outputs):
        outputs["y"][:, :20] = outputs["y"][:, 19::-1]

    path = save(SAME.format(500))
    found = judged(path, shuffle_some, batch="1:4:8", data=data)
    assert found.error < 1e-2
    assert "offset" in found.first_miss()
    assert judged(path, rounded, batch="1:4:8", data=data).passed


def sigmoid_map():
    logits = random(6, 1, 32, 32, scale=6)
    logits[2] = -12  # Nothing is in this picture.
    text = "(float[N,1,32,32] x) => (float[N,1,32,32] y) { y = Sigmoid(x) }"
    return save(text), {"batch": "1:2:4", "data": logits}


def with_logits_off(share):
    def spoil(inputs, outputs):
        outputs["y"] = 1 / (1 + np.exp(-inputs["x"] - 6 * share * random(1, 1, 32, 32, seed=9)))

    return spoil


def test_probabilities_get_the_tolerance_as_it_is():
    path, options = sigmoid_map()
    assert judged(path, with_logits_off(0.002), **options).passed
    found = judged(path, with_logits_off(0.02), **options)
    assert (found.passed, only(found).rule, only(found).tolerance) == (False, "values", 1e-2)


def test_wrong_logits_show_where_every_answer_is_sure():
    def soften(inputs, outputs):
        odds = np.exp(0.8 * inputs["x"])
        outputs["y"] = odds / odds.sum(1, keepdims=True)

    path = save("(float[N,2] x) => (float[N,2] y) { y = Softmax(x) }")
    options = {"batch": "1:2:4", "data": random(8, 2, scale=0.3) + np.float32([8, 0])}
    found = judged(path, soften, **options)
    assert found.error < 1e-2
    assert "logarithms" in found.first_miss()
    assert judged(path, rounded, **options).passed


@pytest.mark.parametrize(("gap", "passes"), [(1e-3, True), (1.0, False)])
def test_a_label_may_change_only_where_the_sources_scores_tie(gap, passes):
    scores = random(8, 10)
    scores[:, 3], scores[:, 4] = 5, 5 - gap
    path = save("(float[N,10] x) => (int64[N] y) { y = ArgMax<axis=1, keepdims=0>(x) }")
    found = judged(path, lambda _, outputs: outputs["y"].fill(4), batch="1:4:8", data=scores)
    assert (found.passed, only(found).rule) == (passes, "labels")


@pytest.mark.parametrize(
    ("order", "passes"), [([1, 0, 2, 3], True), ([0, 1, 3, 2], False), ([0, 0, 2, 3], False)]
)
def test_ranked_rows_may_trade_places_only_where_their_scores_tie(order, passes):
    rows = random(4, 20, 5)
    rows[:, [7, 2, 11, 5], 0] = 9.001, 9, 7, 5
    path = save(
        """(float[N,20,5] x) => (float[N,4,5] y) {
            s = Gather<axis=2>(x, zero)  best, which = TopK(s, four)
            at = Unsqueeze(which, last)  y = GatherND<batch_dims=1>(x, at)
        }""",
        zero=np.int64(0),
        four=[4],
        last=[2],
    )
    found = judged(path, lambda _, out: out.update(y=out["y"][:, order]), batch="1:2:4", data=rows)
    assert (found.passed, only(found).rule) == (passes, "ranked rows")


def set_predictor():
    """Outputs as DETR gives them: of 50 rows, 3 hold an object."""
    rows = random(6, 50, 14)
    rows[..., 13], rows[:, :3, 6] = 6, 12
    rows[:, :3, :4] = rows[:, :3, :4] / 4 - [0, 0, 1.5, 1.5]
    path = save(
        """(float[N,50,14] x) => (float[N,50,10] logits, float[N,50,4] boxes) {
            raw, logits = Split<axis=2>(x, sizes)  boxes = Sigmoid(raw)
        }""",
        sizes=[4, 10],
    )
    return path, {"batch": "1:2:4", "data": rows}


def test_a_metric_excuses_only_what_rounding_explains():
    def jitter_the_idle(size):
        return lambda _, out: out.update(
            logits=out["logits"] + random(50, 10, scale=size) * (np.arange(50) > 2)[:, None]
        )

    def move_an_object(_, outputs):
        outputs["boxes"][:, 0, 0] += 0.08

    path, options = set_predictor()
    assert not judged(path, jitter_the_idle(0.1), **options).passed
    options |= {"metrics": {"boxes": "boxes"}, "same_weights": True}
    assert judged(path, jitter_the_idle(0.01), **options).passed
    assert "rounding explains only" in judged(path, jitter_the_idle(0.1), **options).first_miss()
    assert not judged(path, move_an_object, **options).passed


def test_under_a_metric_a_sample_that_rounding_moves_far_may_be_as_far_off():
    """The first class's logit is what is left of two large numbers."""
    data = random(8, 4)
    data[:, 2], data[:4, :2] = 9, data[:4, :2] + 300
    weights = np.float32([[1.001, 0, 0], [-1.001, 0, 0], [0, 1, 0], [0, 0, 1]])
    path = save("(float[N,4] x) => (float[N,3] y) { y = MatMul(x, w) }", w=weights)

    def off_where(large):
        def spoil(inputs, outputs):
            outputs["y"][(inputs["x"][:, 0] > 100) == large, 0] += 0.4

        return spoil

    options = {"batch": "1:2:4", "data": data, "metrics": {"y": "top1"}, "same_weights": True}
    found = judged(path, off_where(True), **options)
    assert found.passed and found.error > 0.03
    assert not judged(path, off_where(False), **options).passed


@pytest.mark.parametrize(("place", "passes"), [(slice(None), True), (slice(2, 3), False)])
@pytest.mark.parametrize(("factor", "metrics"), [(1.05, {"y": "top1"}), (1.008, None)])
def test_a_sample_must_agree_with_itself_at_each_place(place, passes, factor, metrics):
    def scale(_, outputs):
        outputs["y"][place] *= factor

    found = judged(mlp(), scale, batch="1:2:4", data=random(8, 16), metrics=metrics)
    assert found.passed == passes
    assert passes or "same sample at an earlier place" in found.first_miss()


def test_each_output_can_have_its_own_tolerance():
    def scale_b(_, outputs):
        outputs["b"] *= 1.03

    path = save("(float[N,64] x) => (float[N,64] a, float[N,64] b) { a = Neg(x)  b = Abs(x) }")
    assert not judged(path, scale_b, batch=4).passed
    assert not judged(path, scale_b, batch=4, tolerance={"a": 0.05}).passed
    found = judged(path, scale_b, batch=4, tolerance=["1e-6", "b=0.05"])
    assert found.passed
    assert [output.tolerance for output in found.by_output()] == [1e-6, 0.05]
    with pytest.raises(trtsmith.InputError, match=r"no such output\. Name one of 'a', 'b'"):
        judged(path, scale_b, batch=4, tolerance={"c": 0.05})


def test_the_command_says_which_rule_judged_each_output(cli):
    path = save(
        "(float[N,8] x) => (float[N,8] p, float[N,8] v) { p = Softmax(x)  v = Neg(x) }",
    )
    done = cli("verify", path, path, "--batch", 4, "--tolerance", "v=0.5")
    assert "as values: each sample may be off by 0.002" in done.stdout
    assert "as values: each sample may be off by 0.5" in done.stdout


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("s = Sub(x, k)  y = Relu(s)", "only zeros"),
        ("s = Sub(x, k)  y = Sqrt(s)", "NaN"),
        ("s = Sub(x, k)  y = Sigmoid(s)", "only zeros"),
    ],
)
def test_a_reference_that_shows_nothing_verifies_nothing(body, words):
    path = save(f"(float[N,8] x) => (float[N,8] y) {{ {body} }}", k=100.0)
    with pytest.raises(trtsmith.InputError, match=f"{words}.*nothing can be verified.*--data"):
        trtsmith.verify(path, path, batch="1:4:8")


def test_one_idle_output_among_others_is_named():
    path = save(
        "(float[N,8] x) => (float[N,8] y, float[N,8] z) { s = Sub(x, k)  y = Relu(s)  z = Neg(x) }",
        k=100.0,
    )
    (candidate,) = trtsmith.verify(path, path, batch=4).candidates
    assert any("only zeros for output 'y'" in note for note in candidate.verification.notes)


def test_blank_samples_at_the_start_do_not_let_another_model_pass():
    data = random(155, 16)
    data[:64] = 0
    source, other = mlp(b1=np.zeros(32)), mlp("other.onnx", b1=np.zeros(32), w2=random(32, 16))
    assert not trtsmith.verify(source, other, batch="1:8:32", data=data, locate=False).passed
