"""Imports run in one direction, and an engine loads without onnx or ONNX Runtime."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src/trtsmith"
# The table of the architecture page is the rule: each part imports only from those above it.
ORDER = ["errors", *re.findall(r"(?m)^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text())]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_part_is_listed():
    assert sorted(ORDER[1:]) == sorted(file.parent.name for file in SOURCE.glob("*/__init__.py"))


@pytest.mark.parametrize("part", ORDER[1:])
def test_a_part_imports_only_from_those_above_it(part):
    allowed = {*ORDER[: ORDER.index(part) + 1], "__version__"}
    for file in (SOURCE / part).rglob("*.py"):
        used = {name.split(".")[1] for name in imports(file) if name.startswith("trtsmith.")}
        assert used <= allowed, file


def test_the_path_that_loads_and_runs_an_engine_needs_no_onnx():
    code = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxruntime", "onnxscript"]))
import trtsmith
for part in ("formats", "runtime", "runtime/tensorrt", "tasks/results"):
    for found in pkgutil.iter_modules([f"{trtsmith.__path__[0]}/{part}"]):
        if not found.name.startswith("torch_") and not found.ispkg:
            importlib.import_module(f"trtsmith.{part.replace('/', '.')}.{found.name}")
import trtsmith.tasks.data.pictures, trtsmith.api.stream
print(trtsmith.load.__name__, trtsmith.run.__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "load run\n"


def test_running_on_arrays_needs_no_reader_of_other_files():
    code = """
import sys
sys.modules.update(dict.fromkeys(["PIL", "av", "nibabel", "tokenizers", "jinja2"]))
from trtsmith import load, run, stream, verify
print(load.__name__, run.__name__, stream.__name__, verify.__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "load run stream verify\n"


def test_numpy_is_taught_bfloat16_only_for_a_tensor_of_that_type():
    code = """
import sys, numpy
from trtsmith import load, run
from trtsmith.runtime.tensorrt.flavour import load_tensorrt
trt = load_tensorrt("rtx")
for kind in ("HALF", "INT64", "BOOL", "BF16"):
    spec = trt.describe("x", getattr(trt.api.DataType, kind), ())
    print(numpy.dtype(spec.dtype).itemsize, "ml_dtypes" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.splitlines() == ["2 False", "8 False", "1 False", "2 True"]


def test_onnx_runtime_is_told_to_send_no_telemetry_before_it_loads(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = "import os, sys, trtsmith; print(os.environ['ORT_DISABLE_TELEMETRY'], *sys.modules)"
    value, *loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert value == "1" and "onnxruntime" not in loaded
