"""An ONNX file as a source."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from trtsmith.core.shapes import Profile
from trtsmith.graph.describe import input_specs
from trtsmith.graph.interface import end_at, with_distinct_outputs
from trtsmith.graph.io import read_model, weight_files
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.runtime.runner import Runner
from trtsmith.sources.source import Source, hash_with


class OnnxFile(Source):
    model: ir.Model

    def __init__(self, path: Path, cut_at: Sequence[str] = ()) -> None:
        self.name, self._cut_at = str(path.absolute()), cut_at
        whole = read_model(path)
        self.files = [path, *weight_files(whole)]
        self.model, self.repairs = with_distinct_outputs(end_at(whole, cut_at) if cut_at else whole)
        self._path = path if self.model is whole else None
        self.inputs = input_specs(self.model)

    @property
    def identity(self) -> str:
        return hash_with(self.sha256, self._cut_at) if self._cut_at else self.sha256

    def graph(self, profiles: Sequence[Profile], exporter: str | None) -> ir.Model:
        return self.model

    def runner(self) -> Runner:
        return OnnxRunner(self.model, self._path, literal=True)
