import os
import signal
import subprocess
import sys
from pathlib import Path

import models
import numpy as np
import onnx
import pytest

import trtsmith


def test_help_loads_nothing_heavy():
    code = "import sys, trtsmith.cli; print({'numpy', 'onnx', 'cuda'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_export_needs_no_tensorrt(cli, tmp_path):
    Path("sitecustomize.py").write_text(
        "import sys; sys.modules['tensorrt'] = sys.modules['tensorrt_rtx'] = None"
    )
    path = {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])}
    shapes = "--minShapes=x:1x16", "--optShapes=x:2x16", "--maxShapes=x:4x16"
    result = cli("export", models.mlp(), "-o", "out.onnx", *shapes, "--json", **path).json
    assert (result["precision"], result["verification"]["batch_sizes"]) == ("fp32", [1, 2, 3, 4])
    done = cli("build", "model.onnx", "-o", "m.engine", *shapes, status=3, **path)
    assert "pip install tensorrt-rtx" in done.stderr


def test_an_engine_is_never_run_on_the_cpu(cli):
    cli("build", models.mlp(), "-o", "m.engine", "--batch", "2")
    np.save("x.npy", models.random(2, 16))
    for command in (
        ["run", "m.engine", "--data", "x.npy", "-o", "out.npz"],
        ["verify", "model.onnx", "m.engine"],
        ["bench", "m.engine"],
        ["build", "model.onnx", "-o", "t.engine", "--batch", "2", "--tune"],
    ):
        assert "GPU" in cli(*command, "--json", status=3).json["error"]["message"]
    timed = cli("build", "model.onnx", "-o", "t.engine", "--batch=2", "--layer-seconds=9", status=3)
    assert "--layer-seconds times engines" in timed.stderr


def test_errors_go_to_standard_error_with_a_traceback_only_on_request(cli):
    done = cli("build", models.mlp(), "-o", "m.engine", status=2)
    assert done.stdout == ""
    assert "--batch 1:8:32" in done.stderr
    assert "Traceback" in cli("build", "model.onnx", "-o", "m.engine", "--debug", status=2).stderr


def test_names_from_a_model_stay_plain_text(cli):
    model = onnx.load(models.mlp())
    name = "[red]输出\x1b[2J:0"
    model.graph.output[0].name = model.graph.node[-1].output[0] = name
    onnx.save(model, "模型 1.ONNX", format="protobuf")
    done = cli(
        "build",
        "模型 1.ONNX",
        "-o",
        "新 folder/m.engine",
        "--batch",
        "2",
        "--verbose",
        PYTHONIOENCODING="cp1252",
    )
    assert "[red]" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("batch", ["N", "1"])
def test_run_saves_all_outputs_under_their_names(cli, batch):
    source = models.save(f"(float[{batch},4] x) => (float[{batch},4] file) {{ file = Neg(x) }}")
    np.save("x.npy", x := models.random(5, 4))
    assert "CPUExecutionProvider" in cli("run", source, "--data", "x.npy", "-o", "out.npz").stdout
    np.testing.assert_array_equal(np.load("out.npz")["file"], -x)


def test_bench_sweeps_batches_and_names_what_ran(cli):
    trtsmith.export(models.mlp(), "half.onnx", batch="1:2:4", precision="fp16")
    command = "bench", "model.onnx", "half.onnx", "--batch", "1:2:4", "--seconds", "0.05"
    rows = cli(*command, "--json").json["rows"]
    assert [(row["batch"], row["precision"]) for row in rows] == [
        (batch, precision) for batch in (1, 2, 4) for precision in ("fp32", "fp16")
    ]
    for first, second in zip(rows[::2], rows[1::2], strict=True):
        host = second["host"]
        assert 0 < host["median_ms"] <= host["p90_ms"] <= host["p99_ms"]
        assert second["speedup"] == pytest.approx(first["host"]["median_ms"] / host["median_ms"])
        assert second["samples_per_second"] == pytest.approx(
            1e3 * second["batch"] / host["median_ms"]
        )
        assert first["error"] == 0 < second["error"] < 1e-2
        assert "CPUExecutionProvider" in second["ran_on"]
    assert "speed-up" in cli(*command).stdout


@pytest.mark.parametrize("flag", ["--fp16", "--int8", "--best"])
def test_a_precision_flag_of_trtexec_is_answered(cli, flag):
    said = cli("build", "m.onnx", "-o", "m.engine", flag, status=2).stderr
    assert "Use --precision" in said
    assert "--fp16-io" not in said


@pytest.mark.parametrize(
    ("stop", "ignored"), [("SIGHUP", False), ("SIGQUIT", False), ("SIGHUP", True)]
)
def test_a_hangup_leaves_no_files_unless_it_is_ignored(stop, ignored):
    Path("tmp").mkdir()
    number, command = (
        signal.Signals[stop],
        ["build", models.mlp(), "-o", "m.engine", "--batch=2", "--verbose"],
    )
    with subprocess.Popen(
        [sys.executable, "-m", "trtsmith", *command],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": os.path.abspath("tmp")},
        preexec_fn=lambda: signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("Building"))
        process.send_signal(number)
        process.communicate()
    assert (process.returncode, Path("m.engine").exists()) == (0 if ignored else 130, ignored)
    assert [*Path().rglob("*trtsmith*")] == []
