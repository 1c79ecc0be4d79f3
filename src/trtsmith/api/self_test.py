"""The longer test of `doctor`: small models of several kinds, each built, run and timed."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtsmith.api.bench import bench
from trtsmith.api.build import build
from trtsmith.core.files import scratch_folder
from trtsmith.errors import TrtsmithError, UnavailableError
from trtsmith.runtime.machine.self_tests import FAILED, NOT_RUN, PASSED, UNSUPPORTED, SelfTest

log = logging.getLogger(__name__)

_SECONDS = 0.3


@dataclass(frozen=True)
class _Model:
    name: str
    text: str
    weights: dict[str, tuple[int, ...]]
    axes: str
    precisions: tuple[str, ...] = ("fp16",)
    constants: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path) -> Path:
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {self.text}')
        chance, arrays = np.random.default_rng(0), dict(self.constants)
        for name, shape in self.weights.items():
            arrays[name] = np.float32(chance.standard_normal(shape) / np.prod(shape[1:]) ** 0.5)
        for name, array in arrays.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        onnx.save(model, path)
        return path


_MODELS = (
    _Model(
        "classifier",
        """(float[N,3,64,64] x) => (float[N,10] y) {
            a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1)  b = Relu(a)
            c = Conv<pads=[1,1,1,1]>(b, w2)  d = Add(b, c)  e = Relu(d)
            f = GlobalAveragePool(e)  g = Flatten(f)  y = Gemm<transB=1, alpha=0.5>(g, w3)
        }""",
        {"w1": (32, 3, 3, 3), "w2": (32, 32, 3, 3), "w3": (10, 32)},
        "1:4:8,3,64,64",
        ("fp32", "fp16", "bf16", "int8"),
    ),
    _Model(
        "transformer",
        """(float[N,T,64] x) => (float[N,T,64] y) {
            n = LayerNormalization(x, gain)  q = MatMul(n, wq)  k = MatMul(n, wk)
            t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  m = Mul(s, scale)  p = Softmax(m)
            a = MatMul(p, n)  y = Add(x, a)
        }""",
        {"gain": (64,), "wq": (64, 64), "wk": (64, 64)},
        "1:4:8,8:32:64,64",
        constants={"scale": np.float32(0.125)},
    ),
    _Model(
        "image to image",
        """(float[N,4,H,W] x) => (float[N,4,A,B] y) {
            p = Pad<mode="reflect">(x, pads)  a = Conv(p, w1)
            b = InstanceNormalization(a, gain, shift)  c = Relu(b)
            y = ConvTranspose<strides=[2,2]>(c, w2)
        }""",
        {"w1": (16, 4, 3, 3), "gain": (16,), "shift": (16,), "w2": (16, 4, 2, 2)},
        "1:1:2,4,16:32:64,16:32:64",
        constants={"pads": [0, 0, 1, 1, 0, 0, 1, 1]},
    ),
    _Model(
        "recurrent",
        "(float[12,N,16] x) => (float[12,1,N,32] y) { y = LSTM<hidden_size=32>(x, w, r) }",
        {"w": (1, 128, 16), "r": (1, 128, 32)},
        "12,1:4:8,16",
    ),
)


def self_tests() -> Iterator[SelfTest]:
    with scratch_folder() as folder:
        for model in _MODELS:
            for precision in model.precisions:
                log.info("Trying the %s model in %s", model.name, precision)
                yield _try(model, precision, folder)


def _try(model: _Model, precision: str, folder: Path) -> SelfTest:
    engine, source = folder / "model.engine", model.save(folder / "model.onnx")
    options = {"precision": precision, "calibrate_on_noise": precision == "int8", "cache": False}
    try:
        found = build(source, engine, shapes={"x": model.axes}, **options).verification
        if not found.engine_executed:
            return SelfTest(model.name, precision, NOT_RUN, "There is no GPU for it.", found.error)
        row = bench(engine, seconds=_SECONDS).rows[0]
    except TrtsmithError as error:
        outcome = UNSUPPORTED if isinstance(error, UnavailableError) else FAILED
        return SelfTest(model.name, precision, outcome, str(error))
    detail = f"Timed at batch {row.batch} on {row.ran_on}."
    return SelfTest(model.name, precision, PASSED, detail, found.error, row.host.median_ms)
