"""PyTorch modules, TorchScript and exported programs."""

import contextlib
import copy
import inspect
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from trtsmith.core import trees
from trtsmith.core.tensors import PAST
from trtsmith.frontends.frameworks.adapter import (
    FREE_SIZES,
    Adapter,
    Arrays,
    Bounds,
    Conversion,
    Declared,
    ExportJob,
    Parameters,
    summary,
)
from trtsmith.frontends.frameworks.calling import Calling
from trtsmith.frontends.frameworks.fingerprints import Fingerprint, Step, fingerprints
from trtsmith.frontends.frameworks.torch import decompositions, libraries, operators
from trtsmith.frontends.frameworks.torch import export as torch_export
from trtsmith.frontends.frameworks.torch.cache import KeyValueCache
from trtsmith.frontends.frameworks.torch.fast_paths import in_exportable_form
from trtsmith.frontends.frameworks.torch.free_sizes import with_free_sizes
from trtsmith.frontends.frameworks.torch.guards import (
    NoBranchOnData,
    doubtful_shapes,
    is_pinned,
    refuse_training,
)
from trtsmith.frontends.frameworks.torch.state import ModuleState
from trtsmith.frontends.frameworks.torch.substitutes import name_of
from trtsmith.frontends.frameworks.torch.widening import (
    NARROW,
    WithoutNarrowCasts,
    without_autocast,
)
from trtsmith.frontends.frameworks.torch.writes import WithoutData, WrittenInputs

log = logging.getLogger(__name__)


class TorchModel(Adapter):
    """A module, which it owns and changes freely."""

    framework = f"PyTorch {torch.__version__}"
    _captured: Any = None  # By `torch.export`.
    _twin: "TorchModel | None" = None  # On the GPU, for the reference.
    _suits_gpu = True
    _cache: KeyValueCache | None = None
    _was_narrow = False

    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        self._module = module.eval()
        if odd := {p.dtype for p in module.parameters() if p.is_floating_point()} - {torch.float32}:
            module.float()
            self._was_narrow = not odd.isdisjoint(NARROW)
            self.notes = (f"The weights were {odd.pop()}. The reference uses them in float32.",)
        if isinstance(module, torch.jit.ScriptModule):
            refuse_training(module.inlined_graph)
            self._calling = Calling(_script_parameters(module), example)
        else:
            self._calling = Calling.of(module.forward, example)
        self._makes_cache = (  # It would return a Cache, which no engine can.
            libraries.library_of(module)
            and self._calling.takes("use_cache")
            and self._calling.shown.get(PAST) is None
        )
        self.parameters = replace(
            self._calling.parameters,
            likely_axes=libraries.likely_axes(module),
            most_tokens=libraries.most_tokens(module),
            generates=libraries.generates(module, self._calling.shown),
        )
        self._settle()

    def _settle(self) -> None:
        tensors = [*self._module.parameters(), *self._module.buffers()]
        self._device = tensors[0].device if tensors else torch.device("cpu")
        self._exact = True
        self._input_names: list[str] = []
        self._equivalents: operators.Equivalents = {}
        self._failures: dict[str, str] = {}  # Of the user's own operators, in the last run.
        self._unchecked: dict[str, str] = {}
        self._written = WrittenInputs()

    def use_equivalents(self, functions: operators.Equivalents) -> None:
        self._equivalents = functions

    def use_cache(self, wanted: bool) -> None:
        self._cache = KeyValueCache(self._calling) if wanted else None

    def unchecked_operators(self) -> dict[str, str]:
        return self._unchecked

    def _gpu_names(self) -> list[str]:
        return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]

    def _move(self, gpu: int | None) -> None:
        self._device, self._exact = torch.device("cpu" if gpu is None else f"cuda:{gpu}"), False
        self._module = self._moved()

    def _moved(self) -> torch.nn.Module:
        return self._module.to(self._device)

    def _tensors(self, inputs: Arrays) -> dict[str, torch.Tensor]:
        # A model may write into its inputs, so on the CPU it gets copies.
        on_gpu = self._device.type != "cpu"
        return {
            name: torch.from_numpy(a if on_gpu and a.flags.carray else a.copy()).to(self._device)
            for name, a in inputs.items()
        }

    def _call(self, module: Any, tensors: dict[str, torch.Tensor]) -> Any:
        if self._cache:
            return self._cache.call(module, tensors)
        if self._makes_cache:
            return self._calling.call(module, tensors, use_cache=False)
        return self._calling.call(module, tensors)

    def _forward(self, inputs: Arrays) -> Any:
        self._input_names = [name for name in inputs if name not in self._held]
        on_gpu = self._device.type == "cuda"
        self.device = torch.cuda.get_device_name(self._device) if on_gpu else "CPU"
        self._failures = {}
        with (
            torch.no_grad(),
            _true_fp32() if on_gpu and self._exact else contextlib.nullcontext(),
            operators.falling_back(self._equivalents, self._failures),
            self._in_fp32(),
            self._holding(self._module, self._tensors(inputs)) as tensors,
            self._written.watching(tensors, inputs if self._exact else None),
        ):
            return self._call(self._module, tensors)

    @contextlib.contextmanager
    def _in_fp32(self) -> Iterator[None]:
        """A model that is only timed keeps its autocast."""
        with (
            without_autocast() if self._exact else contextlib.nullcontext(),
            WithoutNarrowCasts() if self._was_narrow else contextlib.nullcontext(),
        ):
            yield

    def _state(self) -> ModuleState:
        return ModuleState(self._module, self._device)

    def written(self) -> dict[str, str]:
        return self._written.outputs

    def _written_inputs(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return self._written.as_outputs(outputs)

    def reference(self, inputs: Arrays) -> Arrays:
        self._failures = {}
        outputs = self._where_quickest(inputs)
        self._unchecked |= self._failures
        return outputs

    def _where_quickest(self, inputs: Arrays) -> Arrays:
        """Run a copy on the GPU, unless the model turns out to work only on the CPU."""
        if not (self._exact and self._suits_gpu and torch.cuda.is_available()):
            return self.run(inputs)
        try:
            self._twin = self._twin or self._on_gpu()
            outputs, self.device = self._twin.run(inputs), self._twin.device
        except Exception as error:
            outputs = self.run(inputs)  # If this fails too, the inputs are at fault.
            log.warning("The reference runs on the CPU, as the GPU failed. %s", summary(error))
            self._suits_gpu = False
            self.rest()
        return outputs

    def _on_gpu(self) -> "TorchModel":
        twin = copy.copy(self)
        twin._equivalents = {}  # An operator that fails there may yet run on the CPU.
        twin._device = self._device if self._device.type == "cuda" else torch.device("cuda")
        if twin._device != self._device:
            twin._module = copy.deepcopy(self._module)
            twin._module = twin._moved()
        return twin

    def rest(self) -> None:
        if self._twin:
            self._twin = None
            torch.cuda.empty_cache()

    def _to_numpy(self, tensor: Any) -> np.ndarray:
        if not isinstance(tensor, torch.Tensor):
            return np.asarray(tensor)
        tensor = tensor.detach().to("cpu", copy=self._exact)  # It may be the model's own buffer.
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def structure(self) -> dict[str, Any]:
        names = [n for n in self._input_names if not (self._cache and n.startswith(f"{PAST}."))]
        return {
            "positional": self._calling.positional,
            "arguments": self._calling.tree(names),
            "result": self._output_tree,
            "library": libraries.library_facts(self._module),
            "defaults": {k: v for k, v in self._calling.defaults.items() if k not in names},
            "left_out": [name for name in self.parameters.optional_tensors if name not in names],
            "unread": libraries.unread_inputs(self._module),
            "cache": self._cache.names if self._cache else None,
            "written": self._written.outputs,
        }

    def _weights(self) -> Iterable[np.ndarray]:
        tensors = (t for t in self._module.state_dict().values() if isinstance(t, torch.Tensor))
        return (self._to_numpy(t.dequantize() if t.is_quantized else t) for t in tensors)

    def exporters(self, opset: int | None) -> list[str]:
        scripted = any(isinstance(m, torch.jit.ScriptModule) for m in self._module.modules())
        if scripted or (opset or torch_export.OPSET) < torch_export.OPSET:
            return [torch_export.LEGACY]
        if torch.__version__ < "2.7":  # Its new exporter fails on BatchNorm and on transformers.
            return [torch_export.LEGACY, torch_export.DYNAMO]
        return [torch_export.DYNAMO, torch_export.LEGACY, FREE_SIZES]

    def export(self, job: ExportJob) -> Conversion:
        used: dict[str, None] = {}
        with in_exportable_form(self._module):
            conversion = self._trace(job, used)
        replaced = tuple(name for name in used if self._equivalents.get(name))
        described = decompositions.descriptions(used.keys() - self._equivalents.keys())
        return replace(conversion, decompositions=described, replaced=replaced)

    def _trace(self, job: ExportJob, used: dict[str, None]) -> Conversion:
        names, call, equivalents = list(job.example), self._call, self._equivalents
        written = [name for name in names if name in self._written.outputs]
        in_fp32, adapter, free = self._in_fp32, self, job.exporter == FREE_SIZES

        class FlatModule(torch.nn.Module):
            def __init__(self, model: torch.nn.Module, traced: bool, free: bool) -> None:
                super().__init__()
                self.model, self._traced, self._free = model, traced, free
                self.training = False

            def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
                with (
                    NoBranchOnData(tensors) if self._traced else contextlib.nullcontext(),
                    operators.exporting(equivalents, used),
                    in_fp32(),
                    with_free_sizes(self.model) if self._free else contextlib.nullcontext(),
                    WithoutData() if written or adapter._held else contextlib.nullcontext(),
                    adapter._holding(self.model, dict(zip(names, tensors, strict=True))) as given,
                ):
                    given |= {name: given[name].clone() for name in written}
                    results = trees.tensors_in(call(self.model, given))
                changed = [t for t in map(given.get, written) if all(t is not r for r in results)]
                return (*results, *changed, *(t.clone() for t in adapter._new_state.values()))

        class Retraced(torch.nn.Module):
            def __init__(self, traced: torch.nn.Module) -> None:
                super().__init__()
                self.model = traced

            def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
                with operators.exporting(equivalents, used):
                    return self.model(*tensors)

        tensors = tuple(self._tensors(job.example).values())

        def capture(given: tuple[torch.Tensor, ...], free: bool) -> Any:
            return torch_export.capture(FlatModule(self._module, False, free), given, job)

        def capture_at(shapes: Sequence[tuple[int, ...]]) -> Any:
            with in_exportable_form(self._module):
                return capture(tuple(map(torch.Tensor.new_zeros, tensors, shapes)), True)

        self._capture_at = capture_at
        if job.exporter != torch_export.LEGACY:
            self._captured = capture(tensors, free)
            program = self._captured
            if _operators_in(program) & equivalents.keys():  # Called from within PyTorch's Python.
                program = torch_export.capture(Retraced(program.module()), tensors, job)
            return torch_export.program(program, job, scope="model")
        varies = any(None in shape for shape in job.axes.values())
        if varies and (self._captured is None or is_pinned(self._captured, job.axes.values())):
            with contextlib.suppress(Exception):  # Only `torch.export` knows the sizes to doubt.
                self._captured = capture(tensors, True)
        return torch_export.legacy(FlatModule(self._module, True, False), tensors, job)

    def doubtful_shapes(self, bounds: Bounds) -> list[list[tuple[int, ...]]]:
        if self._captured is None:
            return []
        return list(map(list, doubtful_shapes(self._captured, bounds, self._capture_at)))

    def _prints(self, value: Any) -> list[Fingerprint]:
        tensors = (t for t in _pytree.tree_leaves(value) if isinstance(t, torch.Tensor))
        return fingerprints(map(self._to_numpy, tensors))

    def steps(self, inputs: Arrays) -> list[Step]:
        steps: list[Step] = []
        taken: list[list[Fingerprint]] = []  # Noted beforehand, as a layer may work in place.
        names = {
            layer: name or "the model"
            for name, layer in self._module.named_modules()
            if not isinstance(layer, torch.jit.ScriptModule)
        }

        def after(layer: torch.nn.Module, _: Any, result: Any) -> None:
            takes = taken.pop()
            steps.append(Step(names[layer], type(layer).__name__, takes, self._prints(result)))

        with contextlib.ExitStack() as hooks:
            for layer in names:
                before = layer.register_forward_pre_hook(lambda _, x: taken.append(self._prints(x)))
                hooks.enter_context(before)
                hooks.enter_context(layer.register_forward_hook(after))
            self._forward(inputs)
        return steps


class TorchProgram(TorchModel):
    """A program of `torch.export`. Its dynamic axes were settled when it was made."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._program, self._module = program, program.module()
        if any(each.dtype == torch.bfloat16 for each in program.state_dict.values()):
            self._module, self._was_narrow = copy.deepcopy(self._module).float(), True
            self.notes = ("The program is in bfloat16. The reference runs it in float32.",)
        specs = program.graph_signature.input_specs
        self._arguments = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        inputs = tuple(
            Declared(
                argument.name,
                Declared.dtype_name(value.dtype).replace("bfloat16", "float32"),
                tuple(size if isinstance(size, int) else None for size in value.shape),
            )
            for argument in self._arguments
            if isinstance(value := values[argument.name], torch.Tensor)
        )
        self.parameters = Parameters(inputs)
        if any(node.meta.get("val") is not None and _trains(node) for node in program.graph.nodes):
            raise ValueError("it was exported in training mode. Call eval() before the export")
        self._settle()

    def use_cache(self, wanted: bool) -> None:
        Adapter.use_cache(self, wanted)  # Its arguments were settled when it was made.

    def _unflatten(self, tensors: dict[str, Any]) -> Any:
        flat = [tensors.get(a.name, getattr(a, "value", None)) for a in self._arguments]
        return _pytree.tree_unflatten(flat, self._program.call_spec.in_spec)

    def _call(self, module: Any, tensors: dict[str, torch.Tensor]) -> Any:
        leading, keywords = self._unflatten(tensors)
        return module(*leading, **keywords)

    def _moved(self) -> torch.nn.Module:
        from torch.export.passes import move_to_device_pass

        moved = move_to_device_pass(self._program, self._device).module()
        return copy.deepcopy(moved).float() if self._was_narrow else moved

    def structure(self) -> dict[str, Any]:
        leading, keywords = self._unflatten({each.name: each for each in self.parameters.inputs})
        names = list(inspect.signature(self._module.forward).parameters)[: len(leading)]
        arguments = dict(zip(names, leading, strict=True)) | keywords
        tree, _ = trees.flatten(arguments, lambda _, declared: declared.name)
        nesting = {"arguments": tree, "result": self._output_tree}
        return {"positional": [*names, *keywords], **nesting, "written": self._written.outputs}

    def exporters(self, opset: int | None) -> list[str]:
        return [torch_export.DYNAMO]

    def export(self, job: ExportJob) -> Conversion:
        """Trace the program again only where an operator needs another form."""
        called = _operators_in(self._program)
        has_effects = self._written.outputs or self._held
        if self._was_narrow or has_effects or not called.isdisjoint(self._equivalents):
            return super().export(job)
        try:
            return torch_export.program(self._program, job)
        except Exception:
            if called.isdisjoint(decompositions.SUBSTITUTES):
                raise
        return super().export(job)

    def steps(self, inputs: Arrays) -> list[Step]:
        steps, prints = [], self._prints

        class Watcher(torch.fx.Interpreter):
            def run_node(self, node: torch.fx.Node) -> Any:
                if node.op != "call_function":
                    return super().run_node(node)
                computed = [other for other in node.all_input_nodes if other.op != "get_attr"]
                takes = prints([self.env[other] for other in computed])
                result = super().run_node(node)
                steps.append(Step(node.name, str(node.target), takes, prints(result)))
                return result

        with torch.no_grad(), self._holding(self._module, self._tensors(inputs)) as tensors:
            leading, keywords = self._unflatten(tensors)
            Watcher(self._module).run(*leading, *keywords.values())
        return steps


def _operators_in(program: torch.export.ExportedProgram) -> set[str]:
    return {name_of(node.target) for node in program.graph.nodes}


def _trains(node: torch.fx.Node) -> bool:
    """Tell whether it is a dropout or a batch norm that was traced in training mode."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not any(part in schema.name for part in ("dropout", "batch_norm")):
        return False
    given = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
    has_effect = given.get("p") or given.get("running_mean") is not None
    return bool(has_effect and (given.get("train") or given.get("training")))


def _script_parameters(module: Any) -> Iterator[inspect.Parameter]:
    for argument in module.forward.schema.arguments[1:]:
        yield inspect.Parameter(
            argument.name.partition(".")[0],
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value
            if argument.has_default_value()
            else inspect.Parameter.empty,
            annotation=str(argument.type),
        )


@contextlib.contextmanager
def _true_fp32() -> Iterator[None]:
    # On a GPU, PyTorch may compute in TF32, which is too coarse for a reference.
    backends: Any = torch.backends
    settings: list[Any] = [(p, "allow_tf32", False) for p in (backends.cudnn, backends.cuda.matmul)]
    if hasattr(backends.cudnn, "conv"):  # The old flags raise once a program has used the new.
        parts = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
        settings = [(part, "fp32_precision", "ieee") for part in parts]
    with contextlib.ExitStack() as stack:
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
