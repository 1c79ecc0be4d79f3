"""What we use of TensorRT proper exists in its real bindings, which load over empty libraries."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import binding_uses
import pytest

import trtsmith

SOURCE = Path(trtsmith.__file__).parent
# Each of these stands behind a test for the feature, or for the flavour.
ONLY_RTX = {
    "ComputeCapability", "DynamicShapesKernelSpecializationStrategy",
    "IBuilderConfig.num_compute_capabilities", "IBuilderConfig.set_compute_capability",
    "IBuilderConfig.create_runtime_cache", "IExecutionContext.is_stream_capturable",
    "IBuilderConfig.dynamic_shapes_kernel_specialization_strategy",
    "IBuilderConfig.set_execution_context_allocation_strategy",
}  # fmt: skip
OF_A_SUBCLASS = {"ILayer.attention"}
VERSIONS = {
    "tensorrt-cu12-bindings==10.3.0": {
        "EngineStat", "EngineStat.STRIPPED_WEIGHTS_SIZE", "IAttentionInputLayer",
        "ICudaEngine.create_runtime_config", "ICudaEngine.get_engine_stat",
        "ICudaEngine.get_aliased_input_tensor",
    },
    "tensorrt-cu13-bindings==10.14.*": {"ICudaEngine.get_aliased_input_tensor"},
    "tensorrt-cu13-bindings==11.*": {"BuilderFlag.FP16", "BuilderFlag.INT8", "ICudaEngine.device_memory_size"},
}  # fmt: skip


def output(*words, **more):
    return subprocess.check_output(list(map(str, words)), text=True, **more)


@pytest.mark.network
@pytest.mark.older_python
@pytest.mark.skipif(not shutil.which("gcc") or sys.platform != "linux", reason="needs gcc")
@pytest.mark.parametrize("requirement", VERSIONS)
def test_every_name_signature_and_callback_exists(requirement):
    output(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", ".", requirement)
    module = "tensorrt_bindings/tensorrt.so"
    symbols = re.findall(r" U ((?!_?Py|dl)\w+)\n", output("nm", "-D", module))
    Path("empty.c").write_text("".join(f"void *{name}() {{ return 0; }}\n" for name in symbols))
    for library in re.findall(r"libnv\w+\.so\.\d+", output("readelf", "-d", module)):
        output("gcc", "-shared", "-fPIC", "empty.c", "-o", library)
    here = {"LD_LIBRARY_PATH": ".", "PYTHONPATH": "."}
    found = json.loads(output(sys.executable, binding_uses.__file__, SOURCE, env=here))
    assert set(found) == ONLY_RTX | OF_A_SUBCLASS | VERSIONS[requirement]


def test_every_file_that_uses_the_bindings_is_read():
    using = (f for f in SOURCE.rglob("*.py") if re.search(r"(?<!trtsmith)\.api\b", f.read_text()))
    assert {file.relative_to(SOURCE).as_posix() for file in using} <= set(binding_uses.FILES)
