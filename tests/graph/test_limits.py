"""Past a limit, or on a failing machine, there is a clear error and no bad engine."""

import concurrent.futures
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import models
import onnx
import pytest

import trtsmith
from trtsmith import InputError
from trtsmith.formats.planfile import PlanFile


def refused_quickly(words, source="model.onnx", **options):
    start = time.process_time()
    with pytest.raises(InputError, match=words):
        trtsmith.export(source, "m.onnx", **options)
    assert time.process_time() - start < 10


@pytest.mark.alone
def test_a_file_beyond_protobufs_limit():
    os.truncate(models.mlp(), 3 << 30)
    refused_quickly("at most 2.*external data")


def test_weights_that_are_only_declared():
    model = onnx.load(models.mlp())
    model.graph.initializer[0].dims[:] = [1 << 20, 1 << 20]
    onnx.save(model, "model.onnx")
    refused_quickly("GiB of weights")
    model.graph.initializer[0].dims[:] = [64, 64]
    onnx.save(model, "model.onnx")
    refused_quickly("'w1' is cut off", batch=2)


@pytest.mark.parametrize(("levels", "words"), [(20, "500,000 nodes"), (0, "calls itself")])
def test_functions_that_multiply_or_recur(levels, words):
    model = models.proto("(float[4] x) => (float[4] y) { y = own.f0(x) }")
    header = '<domain: "own", opset_import: ["" : 17, "own" : 1]>'
    for level in range(levels + 1):
        call = f"own.f{level + 1}" if level < levels else "Neg" if levels else "own.f0"
        text = f"{header} f{level} (a) => (c) {{ b = {call}(a)  c = {call}(b) }}"
        model.functions.append(onnx.parser.parse_function(text))
    onnx.save(model, "model.onnx")
    refused_quickly(words)


def test_subgraphs_that_nest_too_deep():
    text = "y0 = Neg(x)"
    for level in range(26):
        branches = f"then_branch = t() => (float[4] y{level}) {{ {text} }}, else_branch = e() => (float[4] z{level}) {{ z{level} = Abs(x) }}"
        text = f"y{level + 1} = If(c) <{branches}>"
    refused_quickly(
        "more than 24 deep", models.save(f"(float[4] x, bool c) => (float[4] y26) {{ {text} }}")
    )


def test_a_range_that_needs_too_much_memory():
    refused_quickly("GiB.*Lower the", models.mlp(), batch="1:2:2000000000")
    text = "(float[N,1] x) => (float y) { t = Transpose(x)  p = MatMul(x, t)  y = ReduceSum<keepdims=0>(p) }"
    refused_quickly(r"'p' has shape \(200000, 200000\)", models.save(text), batch="1:2:200000")


def build_command(*more):
    return [
        sys.executable,
        "-m",
        "trtsmith",
        "build",
        "model.onnx",
        "-o",
        "m.engine",
        "--target=sm86",
        *more,
    ]


@pytest.mark.parametrize("room", [100, 20_000])
def test_a_full_disk_leaves_the_earlier_engine(room):
    trtsmith.build(models.mlp(), "m.engine", batch=2, targets=["sm86"])
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    done = subprocess.run(
        build_command("--batch=1:2:4"),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert (done.returncode, "Free some space" in done.stderr) == (2, True), done.stderr
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


def test_a_folder_that_cannot_be_written():
    with pytest.raises(InputError, match=r"Cannot write '/sys/m\.engine'"):  # Not even by root.
        trtsmith.build(models.mlp(), "/sys/m.engine", batch=2)


def test_two_builds_to_one_path_leave_a_matching_pair():
    models.mlp()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        commands = [build_command(f"--batch={batch}") for batch in (1, 2, 3)]
        assert {done.returncode for done in pool.map(subprocess.run, commands)} == {0}
    assert PlanFile.read(Path("m.engine")).manifest.verification["passed"]
    files = set(os.listdir()) - {"m.engine.kernels"}  # That is written only on a GPU.
    assert files == {"m.engine", "m.engine.json", "m.engine.samples", "model.onnx"}


@pytest.mark.gpu
@pytest.mark.alone
def test_a_full_gpu_is_a_clear_error_and_the_engine_recovers():
    torch = pytest.importorskip("torch")
    source = models.save("(float[N,4096] x) => (float[N,4096] y) { y = Neg(x) }")
    trtsmith.build(source, "m.engine", batch="1:1:16384", precision="fp32", exact_budget=0)
    x = models.random(16384, 4096)
    with trtsmith.load("m.engine") as engine:
        engine(x[:1])
        hog = torch.empty(
            torch.cuda.mem_get_info()[0] - (200 << 20), dtype=torch.uint8, device="cuda"
        )
        with pytest.raises(trtsmith.UnavailableError, match="out of memory"):
            engine(x)
        del hog
        torch.cuda.empty_cache()
        assert (engine(x)["y"] == -x).all()
