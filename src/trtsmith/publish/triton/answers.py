"""Answers texts, pictures or audio with the model file beside it, in Triton's Python backend.

`trtsmith package --answers` copies this file into each version's folder.
"""

from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import trtsmith
from trtsmith.tasks.results.writers import json_answers


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder, on_gpu = Path(__file__).parent, arguments["model_instance_kind"] == "GPU"
        files = (folder / f"model.{kind}" for kind in ("engine", "bundle"))
        self._model = trtsmith.load(
            next(filter(Path.exists, files), folder / "model.onnx"),
            device=int(arguments["model_instance_device_id"]) if on_gpu else "cpu",
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        """Answer all together. If that fails, answer each on its own."""
        rows = [request.inputs()[0].as_numpy().tolist() for request in requests]
        try:
            answers = iter(self._model.predict([_item(row) for each in rows for row in each]))
        except trtsmith.TrtsmithError as error:
            if len(requests) > 1:
                return [self.execute([request])[0] for request in requests]
            return [triton.InferenceResponse([], triton.TritonError(str(error)))]
        responses = []
        for each in rows:
            own = [next(answers) | {"sample": index} for index in range(len(each))]
            column = np.array(json_answers(self._model, own), object)[:, None]
            responses.append(triton.InferenceResponse([triton.Tensor("answers", column)]))
        return responses

    def finalize(self) -> None:
        self._model.close()


def _item(row: list[bytes]) -> Any:
    return row[0] if len(row) == 1 else [text.decode(errors="surrogateescape") for text in row]
