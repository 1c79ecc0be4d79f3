"""Build each framework's common layers over a range of shapes, and print the support table.

Usage: python benchmarks/layers.py [FRAMEWORK...]
"""

import functools
import inspect
import sys
import tempfile
from pathlib import Path

import layer_kinds
import numpy as np
import onnxruntime

import trtsmith

TITLES = {"torch": "PyTorch", "paddle": "Paddle", "keras": "Keras"}
RIGHT = "yes"


@functools.cache
def layers_of(framework: str) -> dict:
    return getattr(layer_kinds, f"{framework}_layers")()


def _weights(shape, seed: int) -> np.ndarray:
    """Fresh layers hold ones and zeros, which would hide a lost scale, shift or variance."""
    return np.random.default_rng(seed).uniform(0.1, 0.6, shape).astype(np.float32)


def _torch(layer, shapes, dtype):
    import torch

    for seed, tensor in enumerate(layer.state_dict().values()):
        if tensor.ndim == 1:
            tensor.copy_(torch.from_numpy(_weights(tensor.shape, seed)))
    flat = torch.utils._pytree.tree_leaves
    return layer, lambda x: [t.detach().numpy() for t in flat(layer.eval()(torch.from_numpy(x)))]


def _paddle(layer, shapes, dtype):
    import paddle

    for seed, tensor in enumerate(layer.state_dict().values()):
        if tensor.ndim == 1:
            tensor.set_value(_weights(tensor.shape, seed))
    layer.eval()
    return layer, lambda x: [t.numpy() for t in paddle.utils.flatten(layer(paddle.to_tensor(x)))]


def _keras(layer, shapes, dtype):
    import keras

    x = keras.Input([a if a == b else None for a, b in zip(*shapes, strict=True)][1:], dtype=dtype)
    model = keras.Model(x, layer(x))
    for seed, weight in enumerate(model.weights):
        if weight.ndim == 1:
            weight.assign(_weights(weight.shape, seed))
    return model, lambda x: [np.asarray(model(x))]


def outcome(framework: str, row: str, folder: Path) -> str:
    """`RIGHT`, or who refused the layer. A wrong result that was let through raises."""
    kind, make = layers_of(framework)[row]
    shapes, dtype = layer_kinds.SHAPES[kind], "int64" if kind == "tokens" else "float32"
    if framework == "keras" and kind in ("line", "image", "volume"):
        shapes = [(shape[0], *shape[2:], shape[1]) for shape in shapes]
    model, run = {"torch": _torch, "paddle": _paddle, "keras": _keras}[framework](
        make(), shapes, dtype
    )
    random = np.random.default_rng(0)
    arrays = [random.uniform(0 if kind == "tokens" else -3, 3, s).astype(dtype) for s in shapes]
    name, graph = _input_name(framework, model), folder / "given.onnx"
    try:
        trtsmith.build(
            model,
            folder / "layer.engine",
            shapes={name: [(low, high, high) for low, high in zip(*shapes, strict=True)]},
            dtypes={name: dtype},
            precision="fp32",
            save_onnx=graph,
            exact_budget=0,
            targets=["sm86"],
        )
    except (trtsmith.BuildError, trtsmith.ToleranceError) as error:
        print(f"{TITLES[framework]}, {row}: {error}", file=sys.stderr)
        if isinstance(error, trtsmith.ToleranceError):
            return "exported wrongly"
        return "not built" if "TensorRT-RTX" in str(error) else "not exported"
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    for array in arrays:
        for result, expected in zip(session.run(None, {name: array}), run(array), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-4, strict=True)
    return RIGHT


def _input_name(framework: str, model) -> str:
    if framework == "keras":
        return model.layers[0].name
    return next(iter(inspect.signature(model.forward).parameters))


def main(frameworks: list[str]) -> None:
    print(f"| layer | {' | '.join(TITLES[name] for name in frameworks)} |")
    print("|---" * (1 + len(frameworks)) + "|")
    for row in sorted({row for name in frameworks for row in layers_of(name)}):
        with tempfile.TemporaryDirectory() as folder:
            cells = [
                outcome(f, row, Path(folder)) if row in layers_of(f) else "" for f in frameworks
            ]
        print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TITLES))
