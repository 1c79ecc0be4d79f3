"""ONNX files, read and written."""

import concurrent.futures
from pathlib import Path

import numpy as np
import onnx
import onnx.numpy_helper

from trtsmith.graph.io import read_model, serialise


def test_threads_may_write_a_graph_whose_weights_are_on_disk():
    names = [f"w{index}" for index in range(40)]
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> g (float[4096] x) => (float[4096] y) {{ y = Sum(x, {", ".join(names)}) }}'
    )
    for index, name in enumerate(names):
        weight = np.full(4096, index, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    graph = read_model(Path("m.onnx"))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(serialise, [graph] * 100)) == {serialise(graph)}
