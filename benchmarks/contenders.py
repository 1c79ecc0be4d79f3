"""The ways to run a workload. Each prepares itself, and gives the calls to time."""

import io
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import networks
import numpy as np
import torch
from workloads import Workload

import trtsmith
from trtsmith.runtime.tensorrt import flavour

LOOSE_TOLERANCE = 0.4
_MAP_BYTES, _MAP_BATCHES = 1 << 30, (16, 64)  # A long series, so that its start weighs little.
_KEPT: list[Any] = []  # Contexts and graphs do not keep alive what they run on.


@dataclass(frozen=True)
class Call:
    """`run` blocks until its result, an array, is ready. It processes `count` batches."""

    name: str
    batch: int
    run: Callable[[], Any]
    count: int = 1
    checked: bool = True
    times_itself: bool = False  # Then `run` returns seconds.


def on_gpu(workload: Workload, batch: int) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array).cuda() for name, array in workload.arrays(batch).items()}


def blocking(call: Callable[[], Any], result: Any = None) -> Callable[[], Any]:
    stream = torch.cuda.current_stream()

    def run() -> Any:
        returned = call()
        stream.synchronize()
        return returned if result is None else result

    return run


def graphed(call: Callable[[], Any]) -> Callable[[], Any]:
    for _ in range(3):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = call()
    _KEPT.append(call)
    return blocking(graph.replay, result)


def _is_float_tensor(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


class Half(torch.nn.Module):
    """FP16 inside, with FP32 inputs and outputs."""

    def __init__(self, model: torch.nn.Module, layout: torch.memory_format) -> None:
        super().__init__()
        flat = all(weight.ndim < 5 for weight in model.parameters())  # Else it has no such layout.
        self.layout = layout if flat else torch.contiguous_format
        for module in model.modules():  # Some constants are neither parameters nor buffers.
            vars(module).update(
                {n: t.cuda().half() for n, t in vars(module).items() if _is_float_tensor(t)}
            )
        self.model = (
            model.cuda().half().to(memory_format=self.layout if flat else torch.preserve_format)
        )

    def forward(self, image: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        if image.is_floating_point():
            layout = self.layout if image.ndim == 4 else torch.contiguous_format
            image = image.to(torch.float16, memory_format=layout)
        return self.model(image, *others).float().contiguous()


def pytorch(workload: Workload, batch: int, _: Path) -> list[Call]:
    torch.backends.cudnn.benchmark = True
    model, inputs = workload.model().cuda(), on_gpu(workload, batch).values()
    calls = [Call("pytorch", batch, blocking(lambda: model(*inputs)))] if workload.output else []
    return calls + _compiled("compile", workload, batch)


def autotuned(workload: Workload, batch: int, _: Path) -> list[Call]:
    """The mode `max-autotune`, but for Triton's convolutions, which take minutes to compile."""
    options = {"coordinate_descent_tuning": True, "max_autotune_conv_backends": "ATEN"}
    return _compiled("autotune", workload, batch, max_autotune=True, **options)


def _compiled(name: str, workload: Workload, batch: int, **options: Any) -> list[Call]:
    if not workload.compiles:
        return []
    torch.backends.cudnn.benchmark = True
    half, inputs = Half(workload.model(), torch.channels_last).eval(), on_gpu(workload, batch)
    compiled = torch.compile(half, dynamic=False, options={"freezing": True, **options})
    with torch.device("cuda"):  # A CUDA graph cannot hold tensors that are made on the CPU.
        return [Call(name, batch, graphed(lambda: compiled(*inputs.values())))]


class _Bare:
    """TensorRT's own API, on a plan."""

    def __init__(self, plan: Any) -> None:
        _KEPT.append(self)
        self._runtime = tensorrt().api.Runtime(tensorrt().logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._config = None
        if tensorrt().compiles_at_run_time:  # Its best kernels at once, not after a while.
            self._config = config = self._engine.create_runtime_config()
            strategies = tensorrt().api.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
            config.set_runtime_cache(cache := config.create_runtime_cache())
            self._cache = cache

    def _context(self) -> Any:
        return self._engine.create_execution_context(*filter(None, [self._config]))

    def enqueuer(self, inputs: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
        context, stream = self._context(), torch.cuda.current_stream().cuda_stream
        for name, tensor in inputs.items():
            assert context.set_input_shape(name, tuple(tensor.shape))
        output = torch.empty(tuple(context.get_tensor_shape("output")), device="cuda")
        tensors = inputs | {"output": output}
        for name, tensor in tensors.items():
            assert context.set_tensor_address(name, tensor.data_ptr())
        return lambda: context.execute_async_v3(stream) and tensors["output"]

    def polygraphy(self, arrays: dict[str, Any], profile: int | None = None) -> Callable[[], Any]:
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(tensorrt().flavour == "rtx"))
        from polygraphy.backend.trt import TrtRunner

        runner = TrtRunner(self._context(), optimization_profile=profile)
        runner.activate()
        return lambda: runner.infer(arrays)["output"]


def tensorrt() -> flavour.TensorRT:
    return flavour.first_usable(flavour.installed())


def half_graphs(
    half: torch.nn.Module, workload: Workload, device: str, batches: tuple[int, int, int]
) -> Iterator[bytes]:
    """Export by tracing, and then with torch.export, as not every traced FP16 graph is valid."""

    def example(batch: int) -> dict[str, torch.Tensor]:
        return {n: torch.from_numpy(a).to(device) for n, a in workload.arrays(batch).items()}

    dynamic = batches[0] < batches[2]
    try:
        networks.export(half, example(batches[0]), graph := io.BytesIO(), dynamic=dynamic)
    except Exception as error:
        print(f"{workload.title}: tracing fails: {str(error)[:200]}", file=sys.stderr)
    else:
        yield graph.getvalue()
    print(f"{workload.title}: the plain engine is made with torch.export", file=sys.stderr)
    given = tuple(example(2 if dynamic else batches[0]).values())
    free = {0: torch.export.Dim.DYNAMIC}
    axes = [free, (free,) * (len(given) - 1)][: len(given)] if dynamic else None
    names = {"input_names": list(workload.inputs), "output_names": ["output"]}
    program = torch.onnx.export(half.eval(), given, dynamic_shapes=axes, verbose=False, **names)
    yield program.model_proto.SerializeToString()


def _half_engine(workload: Workload, batches: tuple[int, int, int]) -> _Bare:
    trt, half = tensorrt(), Half(workload.model(), torch.contiguous_format)
    builder = trt.api.Builder(trt.logger)
    for graph in half_graphs(half, workload, "cuda", batches):
        network = trt.create_network(builder)
        if (parser := trt.api.OnnxParser(network, trt.logger)).parse(graph):
            break
    assert not parser.num_errors, trt.take_errors()
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, shape in workload.inputs.items():
        profile.set_shape(name, *((batch, *shape) for batch in batches))
    config.add_optimization_profile(profile)
    return _Bare(builder.build_serialized_network(network, config))


def expert(workload: Workload, batch: int, _: Path) -> list[Call]:
    """Export and build for the one shape that is timed, and replay a CUDA graph."""
    bare = _half_engine(workload, (batch, batch, batch))
    return [Call("expert", batch, graphed(bare.enqueuer(on_gpu(workload, batch))))]


def plain(workload: Workload, _: int, folder: Path) -> list[Call]:
    """The usual recipe: export in FP16, and build with one profile over the range."""
    bare, calls = _half_engine(workload, workload.batch_range), []
    for batch in workload.batches:
        calls += [
            Call("plain", batch, blocking(bare.enqueuer(on_gpu(workload, batch)))),
            Call("plain+graph", batch, graphed(bare.enqueuer(on_gpu(workload, batch)))),
        ]
        if workload.output:
            calls.append(Call("polygraphy", batch, bare.polygraphy(workload.arrays(batch))))
    return calls


def ours(workload: Workload, _: int, folder: Path) -> list[Call]:
    """`trtsmith.build` with its defaults, but for the options in $TRTSMITH_OPTIONS, as JSON."""
    path, options = folder / "model.engine", json.loads(os.environ.get("TRTSMITH_OPTIONS", "{}"))
    if workload.output:
        workload.export(source := folder / "model.onnx")
    else:
        source = workload.model()
        options = {"data": workload.arrays(8), "tolerance": LOOSE_TOLERANCE, **options}
    for trial in trtsmith.build(source, path, batch=workload.batch_range, **options).trials:
        print(f"{workload.title}: {trial}", file=sys.stderr)
    engine = trtsmith.load(path)
    if not workload.output:
        return [_on_gpu_arrays(engine, workload, batch) for batch in workload.batches]
    calls = [call for batch in workload.batches for call in _our_calls(engine, workload, batch)]
    if workload.same_engine:
        batch, bare = workload.batches[0], _Bare(path.read_bytes())
        exact = [next(iter(p.values()))[0] for p in engine.profiles].index((batch,) * 3)
        calls.append(Call("same engine", batch, bare.polygraphy(workload.arrays(batch), exact)))
    return calls + _load_calls(path, workload)


def _on_gpu_arrays(engine: Any, workload: Workload, batch: int) -> Call:
    tensors = on_gpu(workload, batch)
    return Call("gpu", batch, blocking(lambda: engine(tensors)["output"]))


def _our_calls(engine: Any, workload: Workload, batch: int) -> list[Call]:
    arrays = workload.arrays(batch)
    several = [workload.arrays(batch, seed) for seed in (1, 2, 3)] + [arrays]
    count = int(np.clip(_MAP_BYTES // sum(a.nbytes for a in arrays.values()), *_MAP_BATCHES))
    count -= count % len(several)  # It ends on `arrays`, whose result is the one that is checked.
    worker, stream = engine._workers[0], torch.cuda.current_stream().cuda_stream
    context = worker.context_for(tuple(array.shape for array in arrays.values()))

    def mapped() -> Any:
        for outputs in engine.map(itertools.islice(itertools.cycle(several), count)):
            last = outputs["output"]
        return last

    for other in workload.batches:  # The buffers reach their final size, and so stay put.
        engine(workload.arrays(other))
    addresses = worker.buffers(context)

    return [
        _on_gpu_arrays(engine, workload, batch),
        Call("replay", batch, blocking(lambda: context.launch(addresses, stream)), checked=False),
        Call("host", batch, lambda: engine(arrays)["output"]),
        Call("map", batch, mapped, count),
    ]


_FIRST_RESULT = """
import sys, time, numpy, trtsmith
start = time.perf_counter()
engine = trtsmith.load(sys.argv[1])
engine({k: numpy.ones([a.min for a in v], "float32") for k, v in engine.profiles[0].items()})
print(time.perf_counter() - start)
"""


def _load_calls(path: Path, workload: Workload) -> list[Call]:
    """From `load` to the first result, with the kernel cache warm."""
    batch, arrays = workload.batches[0], workload.arrays(workload.batch_range[0])

    def here() -> float:
        start = time.perf_counter()
        with trtsmith.load(path) as engine:
            engine(arrays)
            return time.perf_counter() - start

    def in_new_process() -> float:
        return float(subprocess.check_output([sys.executable, "-c", _FIRST_RESULT, path]))

    return [
        Call("load", batch, here, checked=False, times_itself=True),
        Call("load, new process", batch, in_new_process, checked=False, times_itself=True),
    ]
