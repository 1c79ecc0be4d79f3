"""A loaded model in the place of a PyTorch module."""

import sys
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from trtsmith.core import trees
from trtsmith.core.state import feeds_of
from trtsmith.core.tensors import MASK, PAST, PRESENT, TensorSpec, defaults_of, held
from trtsmith.errors import InputError
from trtsmith.formats.carried import carried_structure
from trtsmith.formats.privacy import disguised
from trtsmith.formats.records import StandInFacts
from trtsmith.runtime import torch_caches
from trtsmith.runtime.library_config import config_of
from trtsmith.runtime.runner import Runner
from trtsmith.runtime.sequence import CallSequence

_ABSENT = object()
_ATTRIBUTES = ("main_input_name", "base_model_prefix", "input_modalities")
_OF_THE_RESULT = ("return_dict", "use_cache")  # A library's arguments that only shape its result.
_IDLE_AS_ONES = (MASK, "pixel_mask")  # In transformers, these equal None if they hide nothing.


def as_module(runner: Runner) -> "EngineModule":
    """Give the module the name of a library's model, by which its pipelines know what it does."""
    stored = runner._manifest.structure if runner._manifest else None
    stored = stored or carried_structure(runner._metadata, [each.name for each in runner.outputs])
    structure = stored or _plain_structure(runner)
    facts = msgspec.convert(structure, StandInFacts)
    name = facts.library.model if facts.library else ""
    kind = type(name, (EngineModule,), {}) if name.isidentifier() else EngineModule
    return kind(runner, structure, facts)


class EngineModule(torch.nn.Module):
    """Runs inference alone: its results carry no gradients."""

    def __init__(self, runner: Runner, structure: dict[str, Any], facts: StandInFacts) -> None:
        super().__init__()
        self.runner, self._facts = runner, facts
        self._positional, self._result = structure["positional"], structure["result"]
        self._parameters_taken = {key for key, _ in structure["arguments"]["items"]}
        self._leaves = list(trees.leaves(structure["arguments"]))
        self._optional = defaults_of(runner.inputs).keys()
        state = held(runner.inputs)
        self._sequence = CallSequence(runner, state, any_thread=False) if state else None
        self._vectors = [spec for spec in runner.inputs if len(spec.shape) == 1]
        floats = (spec.dtype for spec in runner.inputs if "float" in spec.dtype)
        dtype = torch.half if next(floats, None) == "float16" else torch.float32
        on_gpu = runner._gpu is not None and torch.cuda.is_available()
        place = torch.empty(0, dtype=dtype, device=f"cuda:{runner._gpu}" if on_gpu else "cpu")
        self.register_buffer("_place", place, persistent=False)  # It follows `to` and `half`.
        if library := facts.library:
            self.config = config_of(library.config)
            for name in library.attributes.keys() & _ATTRIBUTES:
                setattr(self, name, library.attributes[name])
        self.eval()

    @property
    def device(self) -> torch.device:
        """Where a pipeline is to put the inputs. The engine itself never moves."""
        return self._place.device

    @property
    def dtype(self) -> torch.dtype:
        return self._place.dtype

    def reset_state(self) -> None:
        """Go back to the state that the module had when it was built."""
        if self._sequence:
            self._sequence.reset()

    def can_generate(self) -> bool:
        return False

    def forward(self, *leading: Any, **keywords: Any) -> Any:
        if len(leading) > len(self._positional):
            raise InputError(f"The model takes the arguments {self._positional}. Pass no more.")
        arguments = dict(zip(self._positional, leading, strict=False)) | keywords
        if not self._facts.library:
            return trees.rebuild(self._result, self._run(self._inputs(arguments)))
        as_dict, use_cache = (arguments.pop(name, None) for name in _OF_THE_RESULT)
        if self._facts.cache:
            result = self._step(arguments, use_cache is not False, *self._facts.cache)
        elif use_cache:
            raise InputError("The engine has no key-value cache. Build it with --past-tokens.")
        else:
            result = trees.rebuild(self._result, self._run(self._inputs(arguments)))
        if as_dict is False and isinstance(result, Mapping):
            return tuple(result.values())
        # A pipeline of transformers would turn any other dict into a plain one.
        utilities = sys.modules.get("transformers.utils.generic")
        if utilities and self._facts.library.name == "transformers" and isinstance(result, dict):
            known = isinstance(result, utilities.ModelOutput)
            return result if known else utilities.ModelOutput(result)
        return result

    def _step(self, arguments: dict[str, Any], keep: bool, parameter: str, key: str) -> Any:
        given = [arguments.pop(name, None) for name in (parameter, PAST)]
        cache = next((each for each in given if each is not None), None)
        ids = arguments.get(self.runner.inputs[0].name)
        if MASK in self._parameters_taken and arguments.get(MASK) is None and ids is not None:
            past = 0 if cache is None else cache.get_seq_length()
            arguments[MASK] = ids.new_ones(len(ids), past + ids.shape[1])
        outputs = self._run(torch_caches.with_cache(self._inputs(arguments), cache))
        result = dict(trees.rebuild(self._result, outputs))
        present = result.pop(PRESENT)
        return trees.Record(result | ({key: torch_caches.extended(cache, present)} if keep else {}))

    def _run(self, tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        written = {label: tensors.get(name) for name, label in self._facts.written.items()}
        given = [tensor for tensor in tensors.values() if isinstance(tensor, torch.Tensor)]
        device = next((t.device for t in given if t.is_cuda), torch.device("cpu"))
        narrow = next((t.dtype for t in given if t.dtype in (torch.half, torch.bfloat16)), None)
        batch = next((len(tensor) for tensor in given if tensor.ndim > 1), 1)
        for spec in self._vectors:
            if spec.name in tensors:
                tensors[spec.name] = _for_each_sample(tensors[spec.name], spec, batch)
        if device.type == "cpu" or not self.runner.is_engine:
            tensors = {name: _on_host(tensor) for name, tensor in tensors.items()}
        outputs = {}
        for name, array in (self._sequence or self.runner)(tensors).items():
            tensor = torch.as_tensor(array, device=device)
            outputs[name] = tensor.to(narrow) if narrow and tensor.is_floating_point() else tensor
        for label, argument in written.items():
            if isinstance(argument, torch.Tensor):  # As the module itself writes into it.
                argument.detach().copy_(outputs[label])
        return outputs

    def _inputs(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Name the tensors. Refuse an argument that the build left out, or held constant."""
        for name, value in arguments.items():
            if name not in self._parameters_taken and not self._changes_nothing(name, value):
                raise InputError(
                    f"The engine was built without the argument {name!r}. Leave it out, or build "
                    "again with it in --shape or among the example inputs."
                )
        tensors = {}
        for route, leaf in self._leaves:
            value = _follow(arguments, route)
            if leaf["kind"] == "tensor":
                if value is not _ABSENT and value is not None:
                    tensors[leaf["name"]] = value
                elif leaf["name"] not in self._optional:
                    raise InputError(f"The argument {trees.dotted(route)!r} is missing. Pass it.")
            elif value is _ABSENT and self._facts.library and self._is_implied(route, leaf):
                continue
            elif (
                value is _ABSENT
                or hasattr(value, "shape")
                or leaf["value"] not in (value, disguised(value))
            ):
                raise InputError(
                    f"The engine was built with {trees.dotted(route)}={leaf['value']!r}. "
                    "Pass that, or build again."
                )
        return tensors

    @staticmethod
    def _is_implied(route: trees.Route, constant: trees.Tree) -> bool:
        return route[0] in _OF_THE_RESULT or constant["value"] is None

    def _changes_nothing(self, name: str, value: Any) -> bool:
        """Tell whether the value is as good as the default that the build used."""
        if name in self._facts.unread:
            return True
        if isinstance(value, torch.Tensor):
            of_transformers = self._facts.library and self._facts.library.name == "transformers"
            return bool(of_transformers and name in _IDLE_AS_ONES and (value == 1).all())
        default = self._facts.defaults.get(name)
        return value is None or (
            type(value) is type(default) and default in (value, disguised(value))
        )


def _for_each_sample(value: Any, spec: TensorSpec, batch: int) -> Any:
    """Repeat a scalar, such as a time step, for an input that holds one for each sample."""
    if np.ndim(value):
        return value
    size = spec.shape[0] if isinstance(spec.shape[0], int) else batch
    return value.expand(size) if isinstance(value, torch.Tensor) else np.full(size, value)


def _follow(value: Any, route: trees.Route) -> Any:
    for key in route:
        try:
            indexed = isinstance(value, Mapping) or isinstance(key, int)
            value = value[key] if indexed else getattr(value, key)
        except (LookupError, AttributeError, TypeError):
            return _ABSENT
    return value


def _on_host(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()


def _plain_structure(runner: Runner) -> dict[str, Any]:
    """Describe a model from no module: its inputs in order, and one output or a tuple."""
    state = feeds_of(held(runner.inputs))
    names = [spec.name for spec in runner.inputs if spec.name not in state]
    results = [
        {"kind": "tensor", "name": s.name} for s in runner.outputs if s.name not in state.values()
    ]
    several = {"kind": "tuple", "items": list(enumerate(results))}
    return {
        "positional": names,
        "arguments": {"kind": "dict", "items": [[n, {"kind": "tensor", "name": n}] for n in names]},
        "result": results[0] if len(results) == 1 else several,
    }
