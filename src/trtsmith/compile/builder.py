"""An ONNX graph in, a TensorRT plan out. TensorRT itself runs in a child process."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from trtsmith.compile import worker
from trtsmith.compile.cache_writes import in_place
from trtsmith.compile.configuring import Extras
from trtsmith.compile.plan import Plan
from trtsmith.core.files import scratch_folder
from trtsmith.core.shapes import Profile
from trtsmith.core.values import ValueRanges
from trtsmith.core.workers import Role, Workers
from trtsmith.errors import BuildError
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.planfile import weights_path
from trtsmith.graph.io import SCRATCH_INLINE_LIMIT, write_model
from trtsmith.runtime.cuda import Gpu, only_gpu, uuid_of
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.tensorrt import flavour
from trtsmith.runtime.tensorrt.messages import Fault
from trtsmith.runtime.trust import HOST_CODE

T = TypeVar("T")
Build = Callable[[Sequence[Profile]], Plan]  # Builds one graph, for these profiles.


class Builder:
    """Builds plans into a temporary folder, which lasts as long as the `with` block.

    Threads may build at once: each call is made by one of the job's workers.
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
        self.workers = Workers(environment)
        self.settings, self.gpu, self._plugins = settings, gpu, tuple(plugins)
        self._flavours = flavour.choose_flavour(
            flavour.installed(), gpu, settings.tensorrt, settings.targets
        )
        # RTX needs no GPU to build. Without one it starts sooner, and builds as it does anywhere.
        blind = self._flavours == ["rtx"] and not (
            plugins or settings.refit or settings.strip_weights
        )
        self._role = Role("TensorRT's builder", BuildError, without_gpu=blind)
        self._numbers = itertools.count(1)

    def __enter__(self) -> "Builder":
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(scratch_folder())
            stack.callback(self.workers.end_idle, keep=0)
            arguments = self._flavours, self.settings, self.gpu, self._plugins, self._extras
            self.toolchain = self.workers.run(self._role, worker.prepare, *arguments)
            if not self.toolchain.compiles_at_run_time:
                # It times kernels, and keeps the times. Other work on the GPU would spoil them.
                self.workers.one_at_a_time(
                    uuid_of(self.gpu) if self.gpu else "", self.shares_memory
                )
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def shares_memory(self) -> bool:
        """Whether the GPU has only the memory that processes leave it, as on a Jetson."""
        return bool(self.gpu and self.gpu.integrated)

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

        with self._written(in_place(model) if self.toolchain.updates_in_place else model) as graph:
            yield build

    def load(self, plan: Plan) -> IsolatedEngine:
        return IsolatedEngine(plan.path, self._plugins, self.workers)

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
        return self.workers.run(self._role, function, self.toolchain, graph, *arguments)
