"""Paddle's layers and saved inference models."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from trtsmith.core import trees
from trtsmith.errors import UnavailableError
from trtsmith.frameworks import paddle_program
from trtsmith.frameworks.adapter import Adapter, Arrays, Axes, Export, digest_of
from trtsmith.frameworks.calling import Calling
from trtsmith.frameworks.fingerprints import Fingerprint, Step, fingerprints


class _Paddle(Adapter):
    framework = f"Paddle {paddle.__version__}"
    _gpu: int | None = None

    def use_gpu(self, index: int | None) -> None:
        if paddle.is_compiled_with_cuda() and (index or 0) < paddle.device.cuda.device_count():
            self._gpu = index or 0
            self.device = paddle.device.cuda.get_device_name(self._gpu)
        elif index is not None:
            raise UnavailableError(f"Paddle cannot use GPU {index}. Choose --device cpu.")
        self._prepare(fast=True)

    def use_cpu(self) -> None:
        self._prepare(fast=True)

    def _prepare(self, fast: bool) -> None:
        raise NotImplementedError

    def exporters(self, opset: int | None) -> list[str]:
        return ["paddle2onnx"]


class PaddleLayer(_Paddle):
    """It owns `layer`, and changes it freely."""

    def __init__(self, layer: Any, example: Any) -> None:
        self._layer = layer
        layer.eval()
        self._calling = Calling.of(layer.forward, example)
        self.inputs, self.takes_any_name = self._calling.inputs, self._calling.takes_any_name
        self._prepare(fast=False)

    def _prepare(self, fast: bool) -> None:
        self._place = "cpu" if self._gpu is None else f"gpu:{self._gpu}"
        self._layer.to(device=self._place)

    @contextlib.contextmanager
    def _placed(self) -> Iterator[None]:
        before = paddle.get_device()
        paddle.set_device(self._place)
        try:
            with paddle.no_grad():
                yield
        finally:
            paddle.set_device(before)

    def _forward(self, inputs: Arrays) -> Any:
        with self._placed():
            tensors = {name: paddle.to_tensor(array) for name, array in inputs.items()}
            return self._calling.call(self._layer, tensors)

    def digest(self) -> str:
        return digest_of(np.asarray(weight) for weight in self._layer.state_dict().values())

    def export(
        self, exporter: str, example: Arrays, axes: Axes, opset: int | None, path: str
    ) -> Export:
        names = tuple(f"trtsmith_input_{index}" for index in range(len(example)))
        specs = [
            paddle.static.InputSpec(list(axes[name]), array.dtype.name, alias)
            for alias, (name, array) in zip(names, example.items(), strict=True)
        ]
        flat = _Flat(self._layer, self._calling, list(example))
        flat.eval()
        with self._placed(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            static = paddle.jit.to_static(flat, input_spec=[specs], full_graph=True)
            try:
                paddle.jit.save(static, str(Path(path).with_name("layer")))
            finally:
                static.forward.rollback()  # It has replaced the methods of the layers within.
        saved = Path(path).parent.glob("layer.*")
        program = next(file for file in saved if file.suffix in (".json", ".pdmodel"))
        weights = str(program.with_suffix(".pdiparams"))
        return Export(names, paddle_program.convert, (str(program), weights, opset))

    def steps(self, inputs: Arrays) -> list[Step]:
        steps: list[Step] = []
        named = self._layer.named_sublayers(include_self=True)
        names = {id(layer): name or "the model" for name, layer in named}

        def after(layer: Any, taken: Any, result: Any) -> None:
            kind = type(layer).__name__
            steps.append(Step(names[id(layer)], kind, _prints(taken), _prints(result)))

        with contextlib.ExitStack() as hooks:
            for layer in self._layer.sublayers(include_self=True):
                hooks.callback(layer.register_forward_post_hook(after).remove)
            self._forward(inputs)
        return steps


def _prints(value: Any) -> list[Fingerprint]:
    parts = paddle.utils.flatten(value)
    return fingerprints(part.numpy() for part in parts if isinstance(part, paddle.Tensor))


@paddle.jit.not_to_static
def _flat_call(layer: Any, calling: Calling, names: list[str], tensors: Any) -> list[Any]:
    converted = paddle.jit.dy2static.Call(layer)  # So that `if tensor:` becomes a graph's branch.
    result = calling.call(converted, dict(zip(names, tensors, strict=True)))
    return list(trees.flatten(result, trees.dotted)[1].values())


class _Flat(paddle.nn.Layer):
    def __init__(self, model: Any, calling: Calling, names: list[str]) -> None:
        super().__init__()
        self.model, self._calling, self._names = model, calling, names

    def forward(self, tensors: Any) -> Any:
        return _flat_call(self.model, self._calling, self._names, tensors)


class PaddleSaved(_Paddle):
    """A saved program, on Paddle Inference."""

    def __init__(self, program: str, weights: str) -> None:
        self._files = program, weights
        self.inputs = paddle_program.inputs(*self._files)
        self._prepare(fast=False)

    def _prepare(self, fast: bool) -> None:
        self._predictor = paddle_program.predictor(*self._files, fast, self._gpu)

    def _forward(self, inputs: Arrays) -> Any:
        return paddle_program.predict(self._predictor, inputs)

    def export(
        self, exporter: str, example: Arrays, axes: Axes, opset: int | None, path: str
    ) -> Export:
        return Export(tuple(example), paddle_program.convert, (*self._files, opset))

    def steps(self, inputs: Arrays) -> list[Step]:
        return paddle_program.steps(*self._files, inputs)
