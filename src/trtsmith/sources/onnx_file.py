"""An ONNX file as a source."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from trtsmith.graph.describe import input_specs
from trtsmith.graph.io import read_model, weight_files
from trtsmith.runtime.onnx_runner import OnnxRunner
from trtsmith.runtime.runner import Runner
from trtsmith.shapes import Profile
from trtsmith.sources.source import Source


class OnnxFile(Source):
    model: ir.Model

    def __init__(self, path: Path) -> None:
        self._path, self.name = path, str(path.absolute())
        self.model = read_model(path)
        self.inputs = input_specs(self.model)
        self.files = [path, *weight_files(self.model)]

    def graph(self, profiles: Sequence[Profile], exporter: str | None) -> ir.Model:
        return self.model

    def runner(self) -> Runner:
        return OnnxRunner(self.model, self._path, literal=True)
