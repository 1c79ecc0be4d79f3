from pathlib import Path

import models
import numpy as np
import pytest

import trtsmith
from trtsmith.passes.precision.calibration import load_calibration

X = models.random(40, 16)
INT8 = dict(precision="int8", batch="1:4:8")


def in_fours(array):
    return (array[start : start + 4] for start in range(0, len(array), 4))


@pytest.mark.parametrize("most", [8, 64])
def test_beside_saved_outputs_an_iterator_calibrates_whole_and_nothing_is_called_held_out(most):
    x = X * np.float32([[9]] + [[1]] * 39)  # The first sample alone sets the range.
    y = models.reference(models.mlp(), x=x)["y"]
    options = dict(reference=in_fours(y), max_samples=most, save_calibration="c.npz", tolerance=0.5)
    result = trtsmith.export("model.onnx", "q.onnx", data=in_fours(x), **options, **INT8)
    saved = load_calibration(Path("c.npz"))
    assert (saved.count, saved.held_out) == (40, False)
    assert saved.ranges["minmax"]["x"] == np.abs(x).max()
    assert "not held out" in result.notes[0]


def test_held_out_samples_never_calibrate_though_the_iterable_reshuffles():
    class Loader:
        chance = np.random.default_rng(0)

        def __iter__(self):
            return in_fours(self.chance.permutation(X))

    trtsmith.export(models.mlp(), "q.onnx", data=Loader(), save_calibration="c.npz", **INT8)
    saved = load_calibration(Path("c.npz"))
    held_out = {sample["x"].tobytes() for sample in saved.samples}
    rest = [row for row in X if row.tobytes() not in held_out]
    assert (saved.count, len(rest), saved.ranges["minmax"]["x"]) == (30, 30, np.abs(rest).max())


OVER_TIME = dict(precision="int8", shapes={"x": "1:4:40,16"}, tolerance=0.5)


def sums_over_time():
    text = "(float[T,16] x) => (float[T,16] y) { s = CumSum(x, zero)  y = MatMul(s, w) }"
    return models.save(text, zero=0, w=models.random(16, 16))


def calls_of(lengths):
    return [abs(models.random(length, 16, seed=seed)) for seed, length in enumerate(lengths)]


def lengths_checked(result):
    return {case.shapes["x"][0] for case in result.verification.cases}


@pytest.mark.parametrize("given_as", [list, iter])
@pytest.mark.parametrize("lengths", [range(21, 29), [30] * 4, [19, 33]])
def test_rows_that_affect_each_other_calibrate_and_judge_in_whole_calls(lengths, given_as):
    calls, options = calls_of(lengths), dict(save_calibration="c.npz", **OVER_TIME)
    result = trtsmith.export(sums_over_time(), "q.onnx", data=given_as(calls), **options)
    saved = load_calibration(Path("c.npz"))
    judging = [sample["x"] for sample in saved.samples]
    rest = [call for call in calls if not any(np.array_equal(call, x) for x in judging)]
    assert saved.held_out and saved.count == len(rest) == len(calls) - len(judging)
    assert saved.ranges["minmax"]["s"] == pytest.approx(max(call.sum(0).max() for call in rest))
    assert lengths_checked(result) >= set(map(len, judging))
    rows = result.verification.real_samples
    assert rows == sum(map(len, judging)) and sum(lengths) // 4 <= rows <= sum(lengths) / 2


@pytest.mark.parametrize("lengths", [[33], [37, 3], [5, 6]])
def test_calls_that_cannot_be_spared_all_judge_and_a_note_says_so(lengths):
    options = OVER_TIME | {"shapes": {"x": f"1:4:{max(lengths) + 2},16"}}
    result = trtsmith.export(sums_over_time(), "q.onnx", data=calls_of(lengths), **options)
    assert lengths_checked(result) >= set(lengths)
    assert result.verification.real_samples == sum(lengths)
    assert any("flatters" in note for note in result.notes)


def test_a_saved_calibration_judges_in_the_same_whole_calls():
    path, calls = sums_over_time(), calls_of(range(21, 29))
    first = trtsmith.export(path, "q.onnx", data=calls, save_calibration="c.npz", **OVER_TIME)
    for data in (None, calls):
        again = trtsmith.export(path, "r.onnx", data=data, calibration="c.npz", **OVER_TIME)
        assert lengths_checked(again) == lengths_checked(first)
        assert again.verification.real_samples == first.verification.real_samples
        assert again.verification.error == first.verification.error
    with pytest.raises(trtsmith.InputError, match="made from other data"):
        cut_otherwise = np.split(np.concatenate(calls), 7)
        trtsmith.export(path, "r.onnx", data=cut_otherwise, calibration="c.npz", **OVER_TIME)


def test_an_engine_is_calibrated_on_the_calls_that_do_not_judge_it():
    calls, options = calls_of([23, 31]), dict(save_calibration="c.npz", **OVER_TIME)
    result = trtsmith.build(sums_over_time(), "q.engine", data=calls, **options)
    saved = load_calibration(Path("c.npz"))
    assert saved.ranges["minmax"]["s"] == pytest.approx(calls[1].sum(0).max())
    assert result.verification.real_samples == 23 and 23 in lengths_checked(result)


@pytest.mark.frameworks
def test_the_graph_that_wins_is_the_one_that_is_calibrated():
    torch = pytest.importorskip("torch")

    class Twofaced(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x) + float(torch.compiler.is_exporting())

    torch.manual_seed(0)  # With some weights, the last layer is rightly kept wide.
    layers = torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4)
    result = trtsmith.export(Twofaced(*layers), "q.onnx", data=X, **INT8)
    assert "TorchScript" in result.exporter and result.mix.narrow_share > 0.9
