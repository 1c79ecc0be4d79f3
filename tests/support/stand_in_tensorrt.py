"""A stand-in for TensorRT's runtime, which queues ONNX Runtime on the stand-in driver.

The builder is never replaced. A plan is only a name here, for the graph that it was built from.
"""

import collections
import itertools
import json
import struct
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx as real
from stand_in_driver import Refusal, Work

import trtsmith
from trtsmith.core import workers
from trtsmith.errors import ExecutionError
from trtsmith.formats.planfile import PlanFile

SCRATCH = 4096


@dataclass
class Contents:
    """What a plan holds."""

    graph: bytes
    profiles: list  # In each, by input, the (min, opt, max) of every axis.
    values: dict = field(default_factory=dict)  # By shape input, its least, best and most values.
    unsized: tuple = ()  # The outputs whose size depends on the data.
    packed: tuple = ()
    aliased: dict = field(default_factory=dict)  # By output, the input that it is written over.
    refittable: bool = False
    stripped: bool = False


PLANS = {}  # By a plan's bytes, its contents.


def build(source, path, proven=True, **options):
    """Build a real plan, which the stand-in can load too. Do it before the stand-in is in place.

    One that is `proven` spares each test the check of its first load.
    """
    graph = path.with_name("given.onnx")
    result = trtsmith.build(source, path, save_onnx=graph, **options)
    manifest = PlanFile.read(path).manifest
    manifest.write(path, verification=manifest.verification | {"engine_executed": proven})
    PLANS[path.read_bytes()] = Contents(graph.read_bytes(), list(manifest.all_profiles))
    return result


def pretend(graph, profiles, **contents):
    """Write a plan's header alone, for what TensorRT-RTX cannot build."""
    header = struct.pack("<4s12xQ4B", b"vtrt", 0, 1, 0, 0, 0) + str(len(PLANS)).encode()
    PLANS[header] = Contents(Path(graph).read_bytes(), profiles, **contents)
    (path := Path("stand-in.engine")).write_bytes(header)
    return path


def _session(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class StandInTensorRT:
    """Takes the place of the module. Enumerations and base classes are the real one's."""

    IRuntimeCache = SimpleNamespace(has_unserialized_changes=None)  # Threads may share this one.

    def __init__(self, driver):
        self.driver, self.logger = driver, None
        self.calls = collections.Counter()
        self.contexts = weakref.WeakSet()
        self.capturable = self.has_statistics = True
        self.compiles_for_contexts = False  # As RTX does, for the first profile.
        self.while_compiling = lambda shapes: None  # A test may wait here, as TensorRT would.

    def __getattr__(self, name):
        return getattr(real, name)

    def error(self, message):
        self.logger.log(real.ILogger.Severity.ERROR, message)

    def refuses(self, name):
        """Fail as TensorRT does, if `driver.fail` was given this name."""
        with self.driver.lock:
            self.calls[name] += 1
        try:
            self.driver.refuse_if_asked(name)
        except Refusal as refusal:
            self.error(f"Cuda Runtime ({refusal.args[0].name})")
            return True
        return False

    def Runtime(self, logger):
        self.logger = logger
        return self

    def deserialize_cuda_engine(self, content):
        if content not in PLANS:
            self.error("The plan is for another version.")
        elif not self.refuses("deserialize_cuda_engine"):
            return Engine(self, PLANS[content])
        return None

    def Refitter(self, engine, logger):
        return Refitter(engine)

    def OnnxParserRefitter(self, refitter, logger):
        return refitter


class Refitter:
    def __init__(self, engine):
        self._engine, self._model = engine, None

    def get_missing_weights(self):
        return []  # It is documented only for a refit that has begun, and not for stripped plans.

    def refit_from_file(self, path):
        self._model = onnx.load(path)
        given, own = (
            [(weight.name, weight.dims) for weight in model.graph.initializer]
            for model in (self._model, self._engine.model)
        )
        return given == own

    def refit_cuda_engine(self):
        self._engine.session = _session(self._model.SerializeToString())
        return True


class Engine:
    device_memory_size = device_memory_size_v2 = SCRATCH
    profiling_verbosity = real.ProfilingVerbosity.DETAILED

    def __init__(self, api, contents):
        self.api, self.contents, self.refittable = api, contents, contents.refittable
        self.model = onnx.load_from_string(contents.graph)
        for weight in self.model.graph.initializer if contents.stripped else ():
            weight.raw_data = bytes(len(weight.raw_data))
        self.session = _session(self.model.SerializeToString())
        self.inputs = [value.name for value in self.session.get_inputs()]
        self.outputs = [value.name for value in self.session.get_outputs()]
        graph = self.model.graph
        self._types = {
            value.name: value.type.tensor_type for value in (*graph.input, *graph.output)
        }
        self.num_io_tensors = len(self.inputs + self.outputs)
        self.num_optimization_profiles = len(contents.profiles)
        if api.has_statistics:
            self.get_engine_stat = lambda _: 1024 if contents.stripped else -1

    def dtype(self, name):
        return onnx.helper.tensor_dtype_to_np_dtype(self._types[name].elem_type)

    def get_tensor_name(self, index):
        return (self.inputs + self.outputs)[index]

    def get_tensor_dtype(self, name):
        return getattr(real, self.dtype(name).name)

    def get_tensor_shape(self, name):
        return [axis.dim_value or -1 for axis in self._types[name].shape.dim]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self.inputs else real.TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        on_host = name in self.contents.values
        return real.TensorLocation.HOST if on_host else real.TensorLocation.DEVICE

    def get_tensor_format(self, name):
        return real.TensorFormat.CHW4 if name in self.contents.packed else real.TensorFormat.LINEAR

    def get_aliased_input_tensor(self, name):
        return self.contents.aliased.get(name)

    def get_tensor_profile_shape(self, name, profile):
        return list(zip(*self.contents.profiles[profile][name], strict=True))

    def get_tensor_profile_values(self, profile, name):
        return self.contents.values[name]

    def create_runtime_config(self):
        return Settings(self.api)

    def create_execution_context(self, settings):
        if self.api.compiles_for_contexts and "any context" not in settings.kernels:
            self.api.calls["compile"] += 1
            settings.kernels.add("any context")
        return None if self.api.refuses("create_execution_context") else Context(self, settings)

    def create_engine_inspector(self):
        names = [node.name for node in self.model.graph.node]
        layers = [{"Name": f"layer {name}", "Metadata": f"[ONNX Layer: {name}]"} for name in names]
        return SimpleNamespace(get_engine_information=lambda _: json.dumps({"Layers": layers}))


class Settings:
    """A runtime config and its cache in one. A kernel is the text of the shapes that it is for."""

    def __init__(self, api):
        self._api, self.kernels, self.uses_cache = api, set(), False

    def set_execution_context_allocation_strategy(self, strategy):
        assert strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED

    def create_runtime_cache(self):
        return self

    def set_runtime_cache(self, cache):
        self.uses_cache = True
        return True

    def serialize(self):
        if self._api.driver.compiling:
            self._api.driver.faults.append("the cache was read while another thread compiled")
        return memoryview(json.dumps(sorted(self.kernels if self.uses_cache else ())).encode())

    def deserialize(self, blob):
        if self._api.refuses("deserialize"):
            return False
        self.kernels.update(json.loads(blob))
        return True


class Context:
    profiler = None

    def __init__(self, engine, settings):
        self._engine, self._api, self._settings = engine, engine.api, settings
        self._profile, self._scratch, self._has_run = 0, None, False
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        self.nvtx_verbosity = engine.profiling_verbosity
        self._api.contexts.add(self)

    def set_optimization_profile_async(self, profile, stream):
        self._profile = profile
        return True

    def set_device_memory(self, address, size):
        self._scratch, self._has_run = (address, size), False

    device_memory = property(fset=lambda self, address: self.set_device_memory(address, SCRATCH))

    def set_input_shape(self, name, shape):
        self._shapes, self._has_run = self._shapes | {name: tuple(shape)}, False
        axes = self._engine.contents.profiles[self._profile][name]
        return all(low <= size <= high for size, (low, _, high) in zip(shape, axes, strict=True))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address and (name in self._engine.contents.values or not address % 256)

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def is_stream_capturable(self, stream):
        return self._api.capturable

    def _read(self, name):
        return self._api.driver.view(
            self._addresses[name], self._shapes[name], self._engine.dtype(name)
        )

    def infer_shapes(self):
        self._api.calls["infer_shapes"] += 1
        engine = self._engine
        feeds = {name: np.zeros(self._shapes[name], engine.dtype(name)) for name in engine.inputs}
        feeds |= {name: self._read(name) for name in engine.contents.values}
        try:
            results = engine.session.run(None, feeds)
        except Exception as error:
            raise RuntimeError("The shapes are inconsistent.") from error
        for name, result in zip(engine.outputs, results, strict=True):
            self._shapes[name] = (
                (-1,) * result.ndim if name in engine.contents.unsized else result.shape
            )
        return []

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def _compile(self):
        api, driver = self._api, self._api.driver
        with driver.lock:
            if driver.captures:
                driver.faults.append("a graph was captured while another thread compiled")
            api.calls["compile"] += 1
            driver.compiling += 1
        try:
            api.while_compiling(self._shapes)
        finally:
            with driver.lock:
                driver.compiling -= 1

    def execute_async_v3(self, stream):
        api, driver, engine = self._api, self._api.driver, self._engine
        if api.refuses("execute_async_v3"):
            return False
        if stream in driver.captures and (not self._has_run or engine.contents.unsized):
            driver.faults.append("a run that has to synchronise was captured")
        if any(
            self._addresses[a] != self._addresses[b] for a, b in engine.contents.aliased.items()
        ):
            driver.faults.append("an output lacks the address of the input that it is written over")
        self._has_run = True
        if (kernel := str(self._shapes)) not in self._settings.kernels:
            self._compile()
            self._settings.kernels.add(kernel)
        feeds = {name: self._read(name) for name in engine.inputs}
        on_host = {name: feeds.pop(name).copy() for name in engine.contents.values}
        targets = {n: self._read(n) for n in engine.outputs if n not in engine.contents.unsized}
        if engine.contents.unsized:  # TensorRT waits for the data that the sizes depend on.
            driver.finish(stream)
            results = engine.session.run(engine.contents.unsized, feeds | on_host)
            for name, result in zip(engine.contents.unsized, results, strict=True):
                allocator = self._allocators[name]
                address = allocator.reallocate_output_async(name, 0, result.nbytes, 256, stream)
                if not address:
                    return False
                allocator.notify_shape(name, result.shape)
                targets[name] = driver.view(address, result.shape, result.dtype)
        context, shapes, session = weakref.ref(self), self._shapes, engine.session

        def run():
            if context() is None or context()._shapes is not shapes:
                driver.faults.append("a context was destroyed or reshaped before its work ran")
                return
            results = session.run(list(targets), feeds | on_host)
            for target, result in zip(targets.values(), results, strict=True):
                target[...] = result

        driver.submit(stream, Work(run, _spans(feeds), (*_spans(targets), self._scratch)))
        if self.profiler:
            driver.finish(stream)
            for node, milliseconds in zip(
                engine.model.graph.node, itertools.count(1), strict=False
            ):
                self.profiler.report_layer_time(f"layer {node.name}", milliseconds)
        return True


def _spans(arrays):
    return tuple((array.ctypes.data, array.nbytes) for array in arrays.values())


def engines_in(process, monkeypatch):
    """Let this class stand for the children that run engines. Builders stay real."""
    real = workers.Child

    def start(task, crash, **more):
        return process() if crash is ExecutionError else real(task, crash, **more)

    monkeypatch.setattr(workers, "Child", start)
