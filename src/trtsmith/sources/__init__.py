"""A source is the user's model: it gives an ONNX graph, and a runner of the original."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from trtsmith.engine.planfile import is_plan
from trtsmith.errors import InputError
from trtsmith.files import existing_file, sha256
from trtsmith.graph.describe import input_specs
from trtsmith.graph.images import ImageInputs, with_image_inputs
from trtsmith.graph.io import read_model, weight_files
from trtsmith.records import to_json
from trtsmith.runtime.onnx_runner import OnnxRunner
from trtsmith.runtime.runner import Runner


class Source:
    """An ONNX file."""

    def __init__(self, source: Any, images: ImageInputs | None = None) -> None:
        """With `images`, the model is seen through inputs that take UINT8 NHWC pixels."""
        self.path = existing_file(source, "source")
        if is_plan(self.path):
            raise InputError(f"'{self.path}' is an engine. Give the model that it was built from.")
        self.model = read_model(self.path)
        self.images = images or ImageInputs()
        if self.images.names:
            self.model = with_image_inputs(self.model, self.images)
        self.inputs = input_specs(self.model)
        self.files: list[Path] = [self.path, *weight_files(self.model)]

    @functools.cached_property
    def sha256(self) -> str:
        return sha256(self.files)

    @property
    def identity(self) -> str:
        """A hash of all that decides the model's function."""
        if not self.images.names:
            return self.sha256
        return hashlib.sha256(f"{self.sha256} {to_json(self.images)}".encode()).hexdigest()

    def runner(self) -> Runner:
        return OnnxRunner(self.model, None if self.images.names else self.path, literal=True)
