import hashlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import models
import numpy as np
import onnx
import psutil
import pytest

import trtsmith
from trtsmith import BuildError, InputError, UnavailableError
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.planfile import PlanFile
from trtsmith.runtime.cuda import Gpu
from trtsmith.runtime.tensorrt import flavour

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_build_without_a_gpu_checks_the_graph_and_says_so(cli):
    options = "--batch", "1:4:8", "--save-onnx", "given.onnx", "--verbose"
    done = cli("build", models.residual_cnn(), "-o", "m.engine", *options)
    assert "The engine was not executed" in done.stdout
    assert "seeded random" in done.stdout
    assert "Building with TensorRT-RTX" in done.stderr
    manifest = json.loads(Path("m.engine.json").read_text())
    for part, file in (("plan", "m.engine"), ("source", "model.onnx")):
        assert manifest[part]["sha256"] == hashlib.sha256(Path(file).read_bytes()).hexdigest()
    verification = manifest["verification"]
    assert (verification["passed"], verification["engine_executed"]) == (True, False)
    assert verification["batch_sizes"] == [1, 3, 4, 8]
    assert 1e-5 < verification["error"] < 1e-2
    assert (manifest["precision"], manifest["targets"]) == ("fp16", ["portable"])
    assert manifest["inputs"] == [{"name": "x", "dtype": "float32", "shape": [None, 3, 16, 16]}]
    assert manifest["outputs"] == [{"name": "y", "dtype": "float32", "shape": [None, 10]}]
    assert [p["x"][0] for p in manifest["exact_profiles"]] == [[4] * 3, [1] * 3, [8] * 3]
    onnx.checker.check_model("given.onnx", full_check=True)
    assert sorted(os.listdir()) == [
        "given.onnx",
        "m.engine",
        "m.engine.json",
        "m.engine.samples",
        "model.onnx",
    ]


def test_several_inputs_profiles_targets_and_settings(cli):
    result = cli(
        "build", models.attention(), "-o", "m.engine", "--json", "--shape", "ids=1:2:4,4:8:16",
        "--profile", "ids=1,32:48:64; mask=1,32:48:64", "--target", "8.6", "--target", "sm_89",
        "--workspace", "1G", "--optimization-level", "2", "--exact-budget", "0",
    ).json  # fmt: skip
    shapes = {tuple(case["shapes"]["mask"]) for case in result["verification"]["cases"]}
    assert shapes >= {(1, 4), (2, 8), (4, 16), (1, 32), (1, 48), (1, 64)}
    assert (result["targets"], result["exact_profiles"]) == (["sm86", "sm89"], [])
    assert [spec["name"] for spec in result["outputs"]] == ["y", "pooled"]


def test_exact_profiles_keep_to_their_budget():
    source, options = models.residual_cnn(), {"batch": "1:4:8", "batches": [2], "targets": ["sm86"]}
    full = trtsmith.build(source, "full.engine", **options)
    assert [p["x"][0].min for p in full.exact_profiles] == [2, 4, 1, 8]
    budget = full.exact_profile_bytes * 2 // 3
    part = trtsmith.build(source, "part.engine", exact_budget=budget, **options)
    assert 0 < part.exact_profile_bytes <= budget
    assert part.exact_profiles == full.exact_profiles[:2]
    assert "Only 2 of 4 exact profiles fit" in part.notes[0]


def test_a_large_model_keeps_its_exact_profile_for_a_single_row():
    """RTX stores the first weights again for that."""
    text = "(float[N,2048] x, float[N,8,2048] t) => (float[N,8,8448] y) {{ {} }}".format(
        "m = MatMul(x, a)  u = Unsqueeze(m, one)  p = MatMul(t, b)  q = MatMul(p, c)  y = Mul(q, u)"
    )
    shapes = {"a": (2048, 8448), "b": (2048, 2048), "c": (2048, 8448)}
    source = models.save(text, one=[1], **{n: models.random(*s) for n, s in shapes.items()})
    built = trtsmith.build(source, "m.engine", batch="1:4:4", precision="fp32", targets=["sm86"])
    assert [p["x"][0].min for p in built.exact_profiles] == [4, 1]
    assert built.exact_profile_bytes > 64 << 20


def test_a_miss_exits_1_and_leaves_earlier_files_alone(cli):
    source = models.mlp()
    cli("build", source, "-o", "m.engine", "--batch", "2")
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    options = "--batch", "2", "--tolerance", "1e-9", "--save-onnx", "given.onnx", "--json"
    done = cli("build", source, "-o", "m.engine", *options, status=1)
    assert done.json["verification"]["passed"] is False
    assert "--precision fp32" in done.stderr
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


def test_a_mismatched_pair_is_detected_on_load():
    for name, batch in (("a", 1), ("b", 2)):
        trtsmith.build(models.mlp(), f"{name}.engine", batch=batch, targets=["sm86"])
    shutil.copy("b.engine", "a.engine")
    with pytest.raises(InputError, match="not the plan that its manifest describes"):
        trtsmith.load("a.engine")
    Path("a.engine.json").unlink()
    assert PlanFile.read(Path("a.engine")).manifest is None


def test_the_first_manifest_format_opens():
    stored = json.loads((FIXTURES / "manifest-1.engine.json").read_text())
    assert (
        Manifest.read(FIXTURES / "manifest-1.engine", stored["plan"]["sha256"]).document == stored
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "cannot be read"),
        ("[]", "Expected `object`"),
        ('{"format_version": 9}', "Upgrade"),
    ],
)
def test_a_bad_manifest_is_refused(text, words):
    Path("m.engine.json").write_text(text)
    with pytest.raises(InputError, match=words):
        Manifest.read(Path("m.engine"), "")


def test_a_crash_in_the_builder_is_an_error(caplog):
    class Crash(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("TensorRT INFO"):  # It is at work.
                for child in psutil.Process().children():
                    child.send_signal(signal.SIGSEGV)

    caplog.set_level(logging.DEBUG, "trtsmith")
    logging.getLogger("trtsmith").addHandler(handler := Crash())
    try:
        with pytest.raises(BuildError, match=r"builder crashed \(Segmentation fault\)"):
            trtsmith.build(models.residual_cnn(), "m.engine", batch="1:2:4")
    finally:
        logging.getLogger("trtsmith").removeHandler(handler)
    assert os.listdir() == ["model.onnx"]
    assert psutil.Process().children() == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_build_stops_and_leaves_no_engine(stop):
    chain = " ".join(f"m{i} = MatMul(t{i}, w)  t{i + 1} = Tanh(m{i})" for i in range(600))
    source = models.save(f"(float[N,8] t0) => (float[N,8] t600) {{ {chain} }}", w=np.eye(8))
    command = (
        "build",
        source,
        "-o",
        "m.engine",
        "--batch",
        "1:2:4",
        "--precision",
        "fp32",
        "--verbose",
    )
    with subprocess.Popen(
        [sys.executable, "-m", "trtsmith", *command],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("Building"))
        time.sleep(0.5)
        children = psutil.Process(process.pid).children()
        process.send_signal(stop)
        assert process.wait(timeout=60) == (-9 if stop == signal.SIGKILL else 130)
    _, left = psutil.wait_procs(children, timeout=10)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in left)
    assert [name for name in os.listdir() if stop != signal.SIGKILL or name[0] != "."] == [
        "model.onnx"
    ]


def test_a_small_workspace_is_named():
    source = models.save(
        "(float[8,256,64,64] x) => (float[8,256,62,62] y) { y = Conv(x, w) }",
        w=models.random(256, 256, 3, 3, scale=0.02),
    )
    with pytest.raises(BuildError, match=r"(?s)limited to 1 MiB.*also fails .* in FP32"):
        trtsmith.build(source, "m.engine", workspace="1M")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "fp12"}, "not a precision"),
        ({"targets": ["sm1"]}, "no target 'sm1'. Choose from sm75"),
        ({"optimization_level": 9}, "from 0 to 5"),
        ({"workspace": "lots"}, "not a size"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"save_onnx": "model.onnx"}, "already reads or writes"),
        ({"batches": [3]}, "batch of 3 is outside"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(InputError, match=words):
        trtsmith.build(models.mlp(), "m.engine", batch=2, **options)
    assert os.listdir() == ["model.onnx"]


H100 = Gpu(0, "H100", "sm90")


@pytest.mark.parametrize(
    ("present", "gpu", "targets", "expected"),
    [
        (["tensorrt", "rtx"], H100, (), "tensorrt"),
        (["tensorrt", "rtx"], None, (), "rtx"),
        (["tensorrt", "rtx"], H100, ("sm86",), "rtx"),
        (["rtx"], H100, (), "rtx"),
    ],
)
def test_the_flavour_suits_the_machine(present, gpu, targets, expected):
    assert flavour.choose_flavour(present, gpu, None, targets)[0] == expected


@pytest.mark.parametrize(("present", "gpu"), [([], H100), (["tensorrt"], None)])
def test_a_missing_flavour_comes_with_its_install_command(present, gpu):
    with pytest.raises(UnavailableError, match="pip install tensorrt"):
        flavour.choose_flavour(present, gpu, None, ())


def test_an_old_tensorrt_is_refused():
    with pytest.raises(UnavailableError, match=r"TensorRT 8\.6\.1 is too old"):
        flavour.TensorRT("tensorrt", types.SimpleNamespace(__version__="8.6.1"))
