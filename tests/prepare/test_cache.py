import concurrent.futures
import importlib
from pathlib import Path

import models
import pytest
from models import random

import trtsmith
from trtsmith.core.files import cache_folder
from trtsmith.frontends.sources import onnx_file
from trtsmith.optimize import calibration
from trtsmith.passes.precision.fitting import PrecisionSearch
from trtsmith.prepare import cache as prepare_cache

DATA = random(8, 16)


@pytest.fixture
def work(monkeypatch):
    """Keeps every stage, and lists those that are really computed."""
    done = []

    def counted(owner, name, stage):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: done.append(stage) or real(*a))

    class Counted(onnx_file.OnnxRunner):
        def __call__(self, inputs):
            done.append("answer")
            return super().__call__(inputs)

    monkeypatch.setattr(prepare_cache, "WORTH_KEEPING", 0)
    monkeypatch.setattr(onnx_file, "OnnxRunner", Counted)
    counted(calibration, "measure_ranges", "calibration")
    counted(PrecisionSearch, "fit", "search")
    return done


def export(work, source="model.onnx", **options):
    work.clear()
    options = {"batch": "1:2:4", "precision": "int8", "data": DATA} | options
    return trtsmith.export(source, "out.onnx", **options), set(work)


def test_a_second_job_repeats_no_stage_and_is_checked_alike(work):
    models.mlp()
    (first, fresh), (second, repeated) = export(work), export(work)
    assert (fresh, repeated) == ({"answer", "calibration", "search"}, {"answer"})
    assert second.verification == first.verification
    assert (second.mix.kept_wide, second.mix.calibrator) == (
        first.mix.kept_wide,
        first.mix.calibrator,
    )
    assert export(work, cache=False)[1] == fresh
    assert export(work, tolerance=0.2)[1] == {"answer", "search"}
    assert export(work, data=DATA + 1)[1] == fresh
    assert export(work, models.mlp(b1=random(32, seed=5)))[1] == fresh


def test_answers_are_kept_for_noise_and_never_for_the_users_data(work):
    source = models.save("(float[N,16] x) => (float[N,16] y) { y = Identity(x) }")
    export(work, source, precision="fp32")
    kept = b"".join(file.read_bytes() for file in cache_folder("stages").glob("*"))
    assert not any(row.tobytes() in kept for row in DATA)
    assert ["answer" in export(work, precision="fp32", data=None)[1] for _ in "12"] == [True, False]


def test_a_search_that_was_cut_short_is_not_kept_and_its_result_has_its_real_name(work):
    options = {"precision": "fp16", "data": None, "search_seconds": 0}
    for _ in range(2):
        result, computed = export(work, models.overflowing(), **options)
        assert "search" in computed
    assert (result.precision, result.mix.narrow_share) == ("fp32", 0)


def test_weights_that_are_replaced_meanwhile_give_no_result_and_leave_nothing(work, monkeypatch):
    models.onnx.save(
        models.onnx.load(models.mlp()), "m.onnx", save_as_external_data=True, location="w"
    )
    real = onnx_file.OnnxFile.runner

    def after_training_saved(source):
        Path("w").write_bytes(Path("w").read_bytes()[::-1][:4] + Path("w").read_bytes()[4:])
        return real(source)

    monkeypatch.setattr(onnx_file.OnnxFile, "runner", after_training_saved)
    with pytest.raises(trtsmith.InputError, match="w' changed while it was being read"):
        export(work, "m.onnx", precision="fp32", data=None)
    assert not Path("out.onnx").exists() and not list(cache_folder("stages").glob("*"))


def test_damage_costs_only_time(work):
    first, fresh = export(work, models.mlp())
    for file in cache_folder("stages").iterdir():
        file.write_bytes(file.read_bytes()[:-3] + b"bad")
    again, repeated = export(work)
    assert (again.verification, repeated) == (first.verification, fresh)


def test_a_proposal_that_is_wrong_is_caught_like_any_other(work, monkeypatch):
    options = {"precision": "fp16", "batch": 2, "data": None}
    with monkeypatch.context() as patch:
        patch.setattr(PrecisionSearch, "fit", lambda *_: None)
        patch.setattr(PrecisionSearch, "by_whole_results", lambda _: iter(()))
        with pytest.raises(trtsmith.ToleranceError):
            export(work, source := models.overflowing(), **options)
    result, _ = export(work, source, **options)
    assert result.verification.passed and result.mix.kept_wide


def test_two_processes_share_it(cli):
    models.mlp()
    words = "export", "model.onnx", "--batch", "1:2:4", "--precision", "fp16", "--json", "-o"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda name: cli(*words, name).json, ("a.onnx", "b.onnx"))
    assert first["verification"] == second["verification"]


@pytest.mark.frameworks
def test_a_file_is_exported_once_and_a_live_model_every_time(work, caplog):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(16, 4)
    torch.jit.script(module).save("net.pt")
    caplog.set_level("INFO", "trtsmith")
    for source, times in (("net.pt", 1), (module, 2)):
        caplog.clear()
        for _ in range(2):
            assert export(work, source, precision="fp32", opset=17)[0].verification.passed
        assert caplog.text.count("Exporting with") == times


def test_weights_that_keep_the_function_are_calibrated_anew(work):
    text = "(float[N,16] x) => (float[N,16] y) { a = MatMul(x, v)  b = Relu(a)  y = MatMul(b, w) }"
    for scale in (1, 64):
        source = models.save(text, v=random(16, 16) * scale, w=random(16, 16, seed=1) / scale)
        assert {"calibration", "search"} <= export(work, source)[1]


@pytest.mark.frameworks
def test_a_file_that_is_replaced_after_loading_leaves_nothing_behind(work, monkeypatch):
    torch = pytest.importorskip("torch")
    old, new = (torch.jit.script(torch.nn.Linear(16, 4)) for _ in range(2))
    old.save("best.pt")
    with monkeypatch.context() as patch:
        module = importlib.import_module("trtsmith.api.export")
        choose = module.choose_samples
        patch.setattr(module, "choose_samples", lambda *a: new.save("best.pt") or choose(*a))
        export(work, "best.pt", precision="fp32")
    export(work, "best.pt", precision="fp32")
    (found,) = trtsmith.load("out.onnx")(DATA[:2]).values()
    assert models.error(found, new(torch.tensor(DATA[:2])).detach().numpy()) < 1e-5


@pytest.mark.frameworks
def test_an_examples_constants_are_never_taken_from_an_earlier_job(work):
    torch = pytest.importorskip("torch")

    class Gain(torch.nn.Module):
        def forward(self, x, gain: float):
            return x * gain

    torch.jit.script(Gain()).save("gain.pt")
    for gain in (1.0, 5.0):
        trtsmith.export("gain.pt", "out.onnx", example_inputs=(torch.ones(2, 16), gain))
    (found,) = trtsmith.load("out.onnx")(DATA[:2]).values()
    assert models.error(found, 5 * DATA[:2]) < 1e-6
