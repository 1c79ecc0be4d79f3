"""A source is the user's model: it gives an ONNX graph, and a runner of the original."""

import functools
from pathlib import Path
from typing import Any

from trtsmith.engine.planfile import is_plan
from trtsmith.errors import InputError
from trtsmith.files import existing_file, sha256
from trtsmith.graph.describe import input_specs
from trtsmith.graph.io import read_model, weight_files
from trtsmith.runtime.onnx_runner import OnnxRunner
from trtsmith.runtime.runner import Runner


class Source:
    """An ONNX file."""

    def __init__(self, source: Any) -> None:
        self.path = existing_file(source, "source")
        if is_plan(self.path):
            raise InputError(f"'{self.path}' is an engine. Give the model that it was built from.")
        self.model = read_model(self.path)
        self.inputs = input_specs(self.model)
        self.files: list[Path] = [self.path, *weight_files(self.model)]

    @functools.cached_property
    def sha256(self) -> str:
        return sha256(self.files)

    def runner(self) -> Runner:
        return OnnxRunner(self.model, self.path, literal=True)
