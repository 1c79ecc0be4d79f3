"""An ONNX graph in, a TensorRT plan out. TensorRT itself runs in a child process."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtsmith.cuda import Gpu
from trtsmith.engine import flavour, worker
from trtsmith.engine.settings import Plan, Settings
from trtsmith.errors import BuildError
from trtsmith.graph.io import write_model
from trtsmith.isolation import Child
from trtsmith.shapes import Profile


class Builder:
    """Builds plans into a temporary folder, which lasts as long as the `with` block."""

    def __init__(self, settings: Settings, gpu: Gpu | None) -> None:
        self.settings, self.gpu = settings, gpu
        self._flavours = flavour.choose_flavour(
            flavour.installed(), gpu, settings.flavour, settings.targets
        )
        self._count = 0

    def __enter__(self) -> "Builder":
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory("-trtsmith")))
            self._child = Child("TensorRT's builder", BuildError)
            stack.callback(lambda: self._child.close())
            self.toolchain = self._child.call(
                worker.prepare, self._flavours, self.settings, self.gpu
            )
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def build(self, model: ir.Model, profiles: Sequence[Profile], **changes: Any) -> Plan:
        """`changes` replace fields of the settings, for this build alone."""
        settings = dataclasses.replace(self.settings, **changes)
        self._count += 1
        plan = self._folder / f"{self._count}.engine"
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            graph = Path(folder, "graph.onnx")
            write_model(model, graph)
            job = self.toolchain, settings, self.gpu, graph, tuple(profiles), plan
            try:
                return self._child.call(worker.build, *job)
            except BuildError:  # The next build starts from a clean process.
                self._child.close()
                self._child = Child("TensorRT's builder", BuildError)
                raise
