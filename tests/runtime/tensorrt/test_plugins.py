"""Plugin libraries. None of these has a kernel: TensorRT-RTX aborts on one made in Python."""

import shutil
import subprocess
from pathlib import Path

import models
import numpy as np
import onnx
import pytest

import trtsmith
from trtsmith import InputError
from trtsmith.formats.planfile import PlanFile

CREATOR = """
import pathlib, tensorrt_rtx as trt

class Creator(trt.IPluginCreatorV3One):
    def __init__(self):
        super().__init__()
        self.name, self.plugin_namespace, self.plugin_version = "Triple", "", "1"
        self.field_names = trt.PluginFieldCollection([])
    def create_plugin(self, name, fields, phase): pathlib.Path("asked").touch()

trt.get_plugin_registry().register_creator(creator := Creator(), "")
"""


def test_the_parser_asks_a_python_plugin_for_its_operator(cli):
    if pytest.importorskip("tensorrt_rtx").__version__.startswith(("1.5", "1.6")):
        pytest.skip("this parser takes no plugins")
    Path("triple.py").write_text(CREATOR)
    model = models.proto("(float[2,4] x) => (float[2,4] y) { t = acme.Triple(x)  y = Neg(t) }")
    model.opset_import.add(domain="acme", version=1)
    onnx.save(model, "model.onnx")
    np.save("x.npy", x := models.random(2, 4))
    np.save("y.npy", -3 * x)
    command = "build", "model.onnx", "-o", "m.engine", "--data", "x.npy", "--reference", "y.npy"
    assert "no plugin provides it" in cli(*command, status=2).stderr
    assert "Could not create the plugin" in cli(*command, "--plugin=triple.py", status=2).stderr
    assert Path("asked").exists()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_shared_library_is_loaded_recorded_and_found_again():
    code = '#include <stdio.h>\n__attribute__((constructor)) void f() { fclose(fopen("loaded", "w")); }'
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-olib.so"], input=code.encode(), check=True
    )
    trtsmith.build(models.mlp(), "m.engine", batch=2, plugins="lib.so", targets=["sm86"])
    assert Path("loaded").exists()
    manifest = PlanFile.read(Path("m.engine")).manifest
    Path("moved").mkdir()
    moved = Path("lib.so").rename("moved/lib.so").absolute()
    assert manifest.plugin_files(Path("moved/m.engine")) == [moved]
    with pytest.raises(InputError, match=r"lib\.so', which is missing or has changed"):
        manifest.plugin_files(Path("m.engine"))
    with pytest.raises(InputError, match=r"model\.onnx' cannot be loaded"):
        trtsmith.build("model.onnx", "m.engine", batch=2, plugins="model.onnx")
