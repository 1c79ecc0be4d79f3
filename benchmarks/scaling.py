"""How the time and the memory of `trtsmith build` grow with the nodes and with the weights.

Memory is the largest sum, over the command and its children, of their proportional set sizes.
Usage: python benchmarks/scaling.py [PRECISION]
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
import psutil

# Layers and their width. Each has two nodes and width x width weights.
SIZES = {"nodes": ((100, 16), (1000, 16)), "weights": ((4, 3968), (40, 3968))}


def write_chain(path: Path, layers: int, width: int) -> int:
    random, nodes, weights = np.random.default_rng(0), [], []
    value = source = ir.val("x", ir.DataType.FLOAT, [4, width])
    for index in range(layers):
        array = random.standard_normal((width, width), np.float32) * np.float32(0.01 / width**0.5)
        array[np.diag_indices(width)] += 1
        weights.append(ir.val(f"w{index}", const_value=ir.tensor(array, name=f"w{index}")))
        nodes.append(ir.node("MatMul", [value, weights[-1]]))
        nodes.append(ir.node("Tanh", nodes[-1].outputs))
        value = nodes[-1].outputs[0]
    value.type, value.shape = source.type, source.shape
    graph = ir.Graph([source], [value], nodes=nodes, initializers=weights, opset_imports={"": 17})
    ir.save(ir.Model(graph, ir_version=10), path, external_data="weights.bin")
    return layers * width * width * 4


def measure(command: list[str]) -> tuple[float, int]:
    start, peak = time.monotonic(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.stderr.read().decode())
    return time.monotonic() - start, peak


def main(precision: str) -> None:
    print("| nodes | weights, MB | seconds | peak memory, MB |\n|--:|--:|--:|--:|")
    for layers, width in (size for pair in SIZES.values() for size in pair):
        with tempfile.TemporaryDirectory() as folder:
            size = write_chain(path := Path(folder, "model.onnx"), layers, width)
            options = "-o", f"{folder}/m.engine", "--precision", precision, "--tolerance", "0.1"
            seconds, peak = measure(
                [sys.executable, "-m", "trtsmith", "build", str(path), *options]
            )
        print(f"| {2 * layers} | {size / 1e6:.1f} | {seconds:.1f} | {peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "fp16")
