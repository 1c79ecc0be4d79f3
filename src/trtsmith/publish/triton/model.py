"""Runs the model file beside it with trtsmith, in Triton's Python backend.

`trtsmith package` copies this file into each version's folder.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import trtsmith


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config, folder = json.loads(arguments["model_config"]), Path(__file__).parent
        self._batches = config["max_batch_size"] > 0
        on_gpu = arguments["model_instance_kind"] == "GPU"
        files = (folder / f"model.{kind}" for kind in ("engine", "bundle"))
        self._model = trtsmith.load(
            next(filter(Path.exists, files), folder / "model.onnx"),
            device=int(arguments["model_instance_device_id"]) if on_gpu else "cpu",
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        """Run requests of one size as one batch. If that fails, try each on its own."""
        calls = [
            {each.name(): each.as_numpy() for each in request.inputs()} for request in requests
        ]
        groups: dict[Any, list[int]] = {}
        for index, call in enumerate(calls):
            sizes = tuple(sorted((name, array.shape[1:]) for name, array in call.items()))
            groups.setdefault(sizes if self._batches else index, []).append(index)
        responses: dict[int, Any] = {}
        pending = list(groups.values())
        for group in pending:
            try:
                responses.update(zip(group, self._answer([calls[i] for i in group]), strict=True))
            except trtsmith.TrtsmithError as error:
                if len(group) > 1:
                    pending += [[index] for index in group]
                else:
                    responses[group[0]] = triton.InferenceResponse(
                        [], triton.TritonError(str(error))
                    )
        return [responses[index] for index in range(len(requests))]

    def _answer(self, calls: list[dict[str, np.ndarray]]) -> list[Any]:
        if not self._batches:
            scalars = [spec.name for spec in self._model.inputs if not spec.shape]
            outputs = self._model(calls[0] | {name: calls[0][name][0] for name in scalars})
            results = [{name: np.atleast_1d(array) for name, array in outputs.items()}]
        else:
            joined = {name: np.concatenate([call[name] for call in calls]) for name in calls[0]}
            (outputs,) = self._model.map([joined], independent=True)  # It pads a short batch.
            ends = np.cumsum([len(next(iter(call.values()))) for call in calls])[:-1]
            parts = zip(*(np.split(array, ends) for array in outputs.values()), strict=True)
            results = [dict(zip(outputs, part, strict=True)) for part in parts]
        return [
            triton.InferenceResponse([triton.Tensor(name, np.array(a)) for name, a in each.items()])
            for each in results
        ]

    def finalize(self) -> None:
        self._model.close()
