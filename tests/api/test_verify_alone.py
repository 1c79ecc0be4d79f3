"""An engine is verified by itself, on the samples that its build stored."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import models
import numpy as np
import pytest
from models import random

import trtsmith
from trtsmith import InputError
from trtsmith.core.shapes import parse_profiles
from trtsmith.formats.options.criteria import Criteria
from trtsmith.formats.planfile import PlanFile
from trtsmith.graph.io import read_model
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification import without_source
from trtsmith.verification.stored import USUAL_BYTES, read_samples

FIXTURE = Path(__file__).parents[1] / "fixtures/samples-1.engine.samples"
RANKING = "(float[N,40] x) => (float[N,5] v, int64[N,5] i) { s = Tanh(x)  v, i = TopK(s, k) }"


def built(source=None, **options):
    options = {"batch": "1:2:4", "exact_budget": 0, "targets": "sm86"} | options
    return trtsmith.build(source or models.mlp(), "m.engine", **options)


def stored(path="m.engine.samples"):
    return read_samples(Path(path), PlanFile.read(Path("m.engine")).manifest.profiles).reference


def holds(row):
    return row.tobytes() in Path("m.engine.samples").read_bytes()


def test_the_samples_tell_the_model_from_another():
    built()
    reference = stored()
    assert reference.spans_range
    assert reference.check(trtsmith.load("model.onnx"), 1e-4).passed
    other = trtsmith.load(models.mlp("other.onnx", b1=random(32, seed=9)))
    assert not reference.check(other, 1e-2).passed


def test_the_user_chooses_whether_their_data_is_stored():
    data = random(4, 16, seed=7)
    assert "holds some of your data" in str(built(data=data, store_samples="data").notes)
    assert any(map(holds, data)) and stored().real_samples
    result = built(data=data)
    assert not any(map(holds, data)) and not stored().real_samples
    assert "your data" not in str(result.notes)
    assert built(data=data, store_samples="none").samples_path is None
    assert not Path("m.engine.samples").exists()
    with pytest.raises(InputError, match=r"stored no samples.*verify SOURCE"):
        trtsmith.verify("m.engine")


@pytest.mark.parametrize(
    "options",
    [dict(precision="int8"), dict(precision="int8", metrics={"y": "top1:0.8"}), dict(decode="classes")],
)  # fmt: skip
def test_noise_tells_the_result_from_another_where_the_types_were_fitted_to_data(options):
    pixels = np.random.default_rng(0).uniform(0, 255, (24, 16)).astype("f4")
    built(data=pixels, save_onnx="given.onnx", **options)
    plan = PlanFile.read(Path("m.engine"))
    samples = without_source.samples_of(plan.path, plan.manifest)
    assert 100 < max(case.inputs["x"].max() for case in samples.reference.cases) <= 256
    trtsmith.export(models.mlp("other.onnx", w2=random(32, 16, seed=9)), "wrong.onnx", batch="1:2:4", decode=options.get("decode"))  # fmt: skip
    for file, is_right in (("given.onnx", True), ("wrong.onnx", False)):
        runner = OnnxRunner(read_model(Path(file)), literal=True)
        assert without_source.check(runner, plan.path, samples, Criteria())[0].passed == is_right


def test_noise_in_which_a_segmenter_finds_nothing_is_a_partial_check():
    source = models.save("(float[N,1,8,8] x) => (float[N,1,8,8] y) { y = Sub(x, far) }", far=500.0)
    data = random(4, 1, 8, 8)
    data[0, 0, 0, 0] = 600
    built(source, data=data, decode="mask", precision="fp32")
    assert stored().cases and not stored().spans_range


def test_saved_outputs_leave_the_source_to_answer_noise():
    x = random(4, 16)
    built(data=x, reference=models.reference(models.mlp(), x=x)["y"])
    assert not any(map(holds, x)) and stored().check(trtsmith.load("model.onnx"), 1e-4).passed


def test_a_large_batch_costs_only_two_samples():
    source = models.save("(float[N,200000] x) => (float[N,200000] y) { y = Tanh(x) }")
    built(source, batch="1:2:64", precision="fp32")
    assert Path("m.engine.samples").stat().st_size < USUAL_BYTES + 65536
    assert {case.shapes["x"][0] for case in stored().cases} >= {1, 2, 64}


def test_rows_that_tie_may_swap_with_no_graph_at_hand():
    data = random(4, 40, scale=0.1)
    data[:, 3], data[:, 9] = 1, 1.0001
    built(models.save(RANKING, k=[5]), data=data, precision="fp32", store_samples="data")
    reference = stored()

    def swapping(first, second):
        order = np.arange(5)
        order[[first, second]] = second, first

        class Swapped(OnnxRunner):
            def __call__(self, inputs):
                return {name: a[:, order] for name, a in super().__call__(inputs).items()}

        return Swapped(models.graph(RANKING, k=[5]), literal=True)

    assert reference.check(swapping(0, 1), 2e-3).passed
    assert not reference.check(swapping(1, 2), 2e-3).passed


def test_a_foreign_missing_or_needless_input_is_named():
    built()
    with pytest.raises(InputError, match="--data needs the source"):
        trtsmith.verify("m.engine", data=random(2, 16))
    shutil.copyfile(FIXTURE, "m.engine.samples")
    with pytest.raises(InputError, match="belongs to another build"):
        trtsmith.verify("m.engine")


def test_format_1_opens_and_a_later_or_damaged_one_is_refused():
    reference = read_samples(FIXTURE, parse_profiles({"x": "1:2:4,40"})).reference
    assert reference.check(trtsmith.load(models.save(RANKING, k=[5])), 1e-4).passed
    with zipfile.ZipFile("later", "w") as archive:
        archive.writestr("samples.json", json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade trtsmith"):
        read_samples(Path("later"), [])
    Path("cut").write_bytes(FIXTURE.read_bytes()[:500])
    with pytest.raises(InputError, match="damaged"):
        read_samples(Path("cut"), [])


def test_a_moved_folder_still_finds_its_source():
    Path("a/engines").mkdir(parents=True)
    trtsmith.build(models.mlp("a/model.onnx"), "a/engines/m.engine", batch=2, targets="sm86")
    Path("a").rename("b")
    plan = PlanFile.read(Path("b/engines/m.engine"))
    assert str(Path("b/model.onnx").absolute()) in plan.rebuild_command
    assert "--source" not in str(trtsmith.inspect(plan.path).notes)


WITHOUT_ONNX = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxruntime", "onnxscript", "PIL", "nibabel", "jinja2"]))
from trtsmith.__main__ import main
main()
"""


def without_onnx(*words):
    command = [sys.executable, "-c", WITHOUT_ONNX, *words, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, text=True).stdout)


@pytest.mark.gpu
def test_an_engine_from_a_machine_with_no_gpu_verifies_and_runs_by_itself(cli):
    np.savez("data.npz", x=(x := random(4, 16)))
    cli("build", models.mlp(), "-o", "a/m.engine", "--batch", "1:2:4", "--data", "data.npz")
    expected = models.reference("model.onnx", x=x)["y"]
    Path("model.onnx").unlink()
    Path("a").rename("b")
    assert without_onnx("verify", "b/m.engine")["passed"]
    assert PlanFile.read(Path("b/m.engine")).manifest.verification["engine_executed"]
    without_onnx("run", "b/m.engine", "--data", "data.npz", "-o", "out.npz")
    assert models.error(np.load("out.npz")["y"], expected) < 1e-2


def test_noise_keeps_to_the_values_that_the_engine_takes():
    source = models.save("(float[2] x, int64[1] n) => (float[K] y) { y = Tile(x, n) }")
    data = [{"x": random(2, seed=n), "n": np.array([n])} for n in (20, 24, 30)]
    built(source, batch=None, data=data, store_samples="noise")
    assert all(20 <= case.inputs["n"][0] <= 30 for case in stored().cases)


@pytest.mark.parametrize("kind", ["data", "noise"])
def test_a_call_that_is_too_large_is_not_stored(monkeypatch, kind):
    monkeypatch.setattr("trtsmith.verification.stored.MOST_BYTES", 10)
    result = built(data=random(4, 16), store_samples=kind)
    assert result.samples_path is None and "No samples are stored" in str(result.notes)


def test_integers_of_noise_stay_within_the_datas():
    text = "(int64[N] x) => (float[N,4] y) { i = Abs(x)  y = Gather(table, i) }"
    built(models.save(text, table=random(5, 4)), data=np.int64([4, 0, 3, 1]))
    assert stored().spans_range


def test_noise_that_passes_a_bound_is_not_stored():
    text = "(float[N,8] x) => (int64[2,K] y) { big = Greater(x, zero)  y = NonZero(big) }"
    data = np.float32([[1, *[-1] * 7]] * 4)
    built(models.save(text, zero=0.0), data=data, bound=8, precision="fp32")
    counts = [case.parts[0].outputs["y"].shape[1] for case in stored().cases]
    assert counts and max(counts) <= 8
