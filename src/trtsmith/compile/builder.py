"""An ONNX graph in, a TensorRT plan out. TensorRT itself runs in a child process."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from trtsmith.compile import worker
from trtsmith.compile.configuring import Extras
from trtsmith.compile.plan import Plan
from trtsmith.core.children import Child, close_all
from trtsmith.core.files import scratch_folder
from trtsmith.core.shapes import Profile
from trtsmith.core.values import ValueRanges
from trtsmith.errors import BuildError
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.planfile import weights_path
from trtsmith.graph.io import SCRATCH_INLINE_LIMIT, write_model
from trtsmith.runtime.cuda import Gpu, only_gpu
from trtsmith.runtime.isolated import EngineProcesses, IsolatedEngine
from trtsmith.runtime.tensorrt import flavour
from trtsmith.runtime.tensorrt.messages import Fault
from trtsmith.runtime.trust import HOST_CODE

T = TypeVar("T")
Build = Callable[[Sequence[Profile]], Plan]  # Builds one graph, for these profiles.


class Builder:
    """Builds plans into a temporary folder, which lasts as long as the `with` block.

    Threads may build at once: each call takes an idle process, or starts one.
    """

    def __init__(
        self,
        settings: BuilderSettings,
        gpu: Gpu | None,
        plugins: Sequence[Path] = (),
        extras: Extras | None = None,
    ) -> None:
        self._extras = extras or Extras()
        environment = only_gpu(gpu) | ({HOST_CODE: "1"} if settings.version_compatible else {})
        self.runners = EngineProcesses(environment)
        self.settings, self.gpu, self._plugins = settings, gpu, tuple(plugins)
        self._flavours = flavour.choose_flavour(
            flavour.installed(), gpu, settings.tensorrt, settings.targets
        )
        # RTX needs no GPU to build. Without one it starts sooner, and builds as it does anywhere.
        blind = self._flavours == ["rtx"] and not (
            plugins or settings.refit or settings.strip_weights
        )
        self._environment = environment | ({"CUDA_VISIBLE_DEVICES": ""} if blind else {})
        self._numbers = itertools.count(1)
        self._idle: list[Child] = []

    def __enter__(self) -> "Builder":
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(scratch_folder())
            stack.callback(self.end_processes, keep=0)
            with self._process() as child:
                self.toolchain = child.call(
                    worker.prepare,
                    self._flavours,
                    self.settings,
                    self.gpu,
                    self._plugins,
                    self._extras,
                )
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def build(
        self,
        model: ir.Model,
        profiles: Sequence[Profile],
        values: ValueRanges | None = None,
        **changes: Any,
    ) -> Plan:
        """Build a plan. `values` are for inputs that are shapes; `changes` amend the settings."""
        with self.building(model, values, **changes) as build:
            return build(profiles)

    @contextlib.contextmanager
    def building(
        self, model: ir.Model, values: ValueRanges | None = None, **changes: Any
    ) -> Iterator[Build]:
        """Write the graph once, to build it for several sets of profiles."""
        settings = dataclasses.replace(self.settings, **changes)

        def build(profiles: Sequence[Profile]) -> Plan:
            plan = self._folder / f"{next(self._numbers)}.engine"
            arguments = settings, self.gpu, tuple(profiles), values or {}, plan, self._extras
            built = self._call(worker.build, graph, *arguments)
            if settings.strip_weights:
                write_model(model, weights_path(plan))
            return built

        with self._written(model) as graph:
            yield build

    def load(self, plan: Plan) -> IsolatedEngine:
        return IsolatedEngine(plan.path, self._plugins, self.runners)

    def parse(self, model: ir.Model) -> tuple[Fault, ...]:
        """Return what the parser refuses."""
        with self._written(model) as graph:
            return self._call(worker.faults, graph)

    @contextlib.contextmanager
    def _written(self, model: ir.Model) -> Iterator[Path]:
        with scratch_folder(self._folder) as folder:
            write_model(model, graph := folder / "graph.onnx", SCRATCH_INLINE_LIMIT)
            yield graph

    def _call(self, function: Callable[..., T], graph: Path, *arguments: Any) -> T:
        with self._process() as child:
            return child.call(function, self.toolchain, graph, *arguments)

    @contextlib.contextmanager
    def _process(self) -> Iterator[Child]:
        try:
            child = self._idle.pop()
        except IndexError:
            child = Child("TensorRT's builder", BuildError, environment=self._environment)
        try:
            yield child
        except BaseException:  # The next build starts from a clean process.
            child.close()
            raise
        self._idle.append(child)

    def end_processes(self, keep: int = 1) -> None:
        """Free the memory of the processes that working side by side has left idle."""
        spare = self._idle[keep:] + self.runners.idle[keep:]
        del self._idle[keep:], self.runners.idle[keep:]
        close_all(spare)
