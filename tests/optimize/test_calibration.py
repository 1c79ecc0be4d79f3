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


@pytest.mark.parametrize("given_as", [list, iter])
def test_rows_that_affect_each_other_are_judged_in_whole_calls(given_as):
    text = "(float[T,16] x) => (float[T,16] y) { s = CumSum(x, zero)  y = MatMul(s, w) }"
    source = models.save(text, zero=0, w=models.random(16, 16))
    calls = [abs(models.random(length, 16, seed=length)) for length in (27, 29, 30)]
    options = dict(precision="int8", shapes={"x": "1:4:40,16"}, tolerance=0.9)
    for way in ("save_calibration", "calibration"):
        result = trtsmith.export(
            source, "q.onnx", data=given_as(calls), **options, **{way: "c.npz"}
        )
        assert {case.shapes["x"][0] for case in result.verification.cases} >= {27, 29, 30}
        assert result.verification.real_samples == 86
        assert any("whole calls judged" in note for note in result.notes)
        assert {len(each["x"]) for each in load_calibration(Path("c.npz")).samples} == {1}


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
