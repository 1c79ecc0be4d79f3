"""Paddle's layers and saved inference models."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from trtsmith.core import trees
from trtsmith.errors import InputError
from trtsmith.frontends.frameworks.adapter import Adapter, Arrays, Conversion, ExportJob
from trtsmith.frontends.frameworks.calling import Calling
from trtsmith.frontends.frameworks.fingerprints import Fingerprint, Step, fingerprints
from trtsmith.frontends.frameworks.paddle import program as paddle_program
from trtsmith.frontends.frameworks.state import Variables


class _Paddle(Adapter):
    framework = f"Paddle {paddle.__version__}"
    _exporter = "paddle2onnx"

    def _gpu_names(self) -> list[str]:
        count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
        return [paddle.device.cuda.get_device_name(index) for index in range(count)]


class PaddleLayer(_Paddle):
    """A layer, which it owns and changes freely."""

    def __init__(self, layer: Any, example: Any) -> None:
        self._layer = layer
        layer.eval()
        self._calling = Calling.of(layer.forward, example)
        self.parameters = self._calling.parameters
        self._move(None)

    def _move(self, gpu: int | None) -> None:
        self._place = "cpu" if gpu is None else f"gpu:{gpu}"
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
            result = self._calling.call(self._layer, tensors)
        for name, tensor in tensors.items():
            if tensor.inplace_version:
                raise InputError(
                    f"The model writes into input {name!r}, which an engine cannot. Let it write "
                    "into a clone, and return that if the caller needs it."
                )
        return result

    def _state(self) -> Variables:
        def held() -> dict[str, Any]:
            return dict([*self._layer.named_parameters(), *self._layer.named_buffers()])

        def assign(name: str, value: np.ndarray) -> None:
            paddle.assign(value, held()[name])

        return Variables(
            lambda: {name: np.array(each) for name, each in held().items()},
            assign,
            self._layer.named_sublayers(include_self=True),
        )

    def _weights(self) -> Iterable[np.ndarray]:
        return map(np.asarray, self._layer.state_dict().values())

    def export(self, job: ExportJob) -> Conversion:
        specs = [
            paddle.static.InputSpec(list(job.axes[name]), array.dtype.name, alias)
            for alias, (name, array) in zip(job.aliases, job.example.items(), strict=True)
        ]
        flat = _FlatLayer(self._layer, self._calling, list(job.example))
        flat.eval()
        with self._placed(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            static = paddle.jit.to_static(flat, input_spec=[specs], full_graph=True)
            try:
                paddle.jit.save(static, str(Path(job.path).with_name("layer")))
            finally:
                static.forward.rollback()  # It has replaced the methods of the layers within.
        saved = Path(job.path).parent.glob("layer.*")
        program = next(file for file in saved if file.suffix in (".json", ".pdmodel"))
        files = str(program), str(program.with_suffix(".pdiparams"))
        return Conversion(job.aliases, partial(paddle_program.convert, *files, job.opset))

    def steps(self, inputs: Arrays) -> list[Step]:
        steps: list[Step] = []

        def after(name: str, layer: Any, taken: Any, result: Any) -> None:
            steps.append(Step(name, type(layer).__name__, _prints(taken), _prints(result)))

        with contextlib.ExitStack() as hooks:
            for name, layer in self._layer.named_sublayers(include_self=True):
                hook = partial(after, name or "the model")
                hooks.callback(layer.register_forward_post_hook(hook).remove)
            self._forward(inputs)
        return steps


def _prints(value: Any) -> list[Fingerprint]:
    parts = paddle.utils.flatten(value)
    return fingerprints(part.numpy() for part in parts if isinstance(part, paddle.Tensor))


@paddle.jit.not_to_static
def _flat_call(layer: Any, calling: Calling, names: list[str], tensors: Any) -> list[Any]:
    converted = paddle.jit.dy2static.Call(layer)  # So that `if tensor:` becomes a graph's branch.
    return trees.tensors_in(calling.call(converted, dict(zip(names, tensors, strict=True))))


class _FlatLayer(paddle.nn.Layer):
    def __init__(self, model: Any, calling: Calling, names: list[str]) -> None:
        super().__init__()
        self.model, self._calling, self._names = model, calling, names

    def forward(self, tensors: Any) -> Any:
        return _flat_call(self.model, self._calling, self._names, tensors)


class PaddleSaved(_Paddle):
    """A saved program, on Paddle Inference."""

    def __init__(self, program: str, weights: str) -> None:
        self._files = program, weights
        self.parameters = paddle_program.parameters(*self._files)
        self._predictor = paddle_program.predictor(*self._files)

    def _move(self, gpu: int | None) -> None:
        self._predictor = paddle_program.predictor(*self._files, fast=True, gpu=gpu)

    def _forward(self, inputs: Arrays) -> Any:
        return paddle_program.predict(self._predictor, inputs)

    def export(self, job: ExportJob) -> Conversion:
        return Conversion(tuple(job.axes), partial(paddle_program.convert, *self._files, job.opset))

    def steps(self, inputs: Arrays) -> list[Step]:
        return paddle_program.steps(*self._files, inputs)
