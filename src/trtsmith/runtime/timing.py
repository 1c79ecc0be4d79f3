"""The GPU's time for an engine, whole and by layer, on the inputs in a worker's buffers."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable

from trtsmith.runtime.cuda import check, create_event, driver, seconds_between
from trtsmith.runtime.loaded_plan import Key
from trtsmith.runtime.stream_worker import StreamWorker


def time_runs(worker: StreamWorker, key: Key, runs: int) -> list[float]:
    context, stream, times = worker.context_for(key), worker.stream, []
    addresses = worker.buffers(context)
    start, stop = create_event(timed=True), create_event(timed=True)
    for _ in range(runs):
        check(driver.cuEventRecord(start, stream))
        context.launch(addresses, stream)
        check(driver.cuEventRecord(stop, stream))
        check(driver.cuEventSynchronize(stop))
        times.append(seconds_between(start, stop))
    check(driver.cuEventDestroy(start))
    check(driver.cuEventDestroy(stop))
    return times


def time_layers(worker: StreamWorker, key: Key, runs: int) -> list[tuple[list[str], str, float]]:
    """Profile on a context of its own, since a profiler cannot be taken off one again."""
    plan, plain = worker.plan, worker.context_for(key)
    addresses = worker.buffers(plain)
    times: dict[str, list[float]] = {}

    class Profiler(plan.trt.api.IProfiler):  # type: ignore[name-defined]
        def report_layer_time(self, layer: str, milliseconds: float) -> None:
            times.setdefault(layer, []).append(milliseconds / 1e3)

    def seconds(run: Callable[..., None]) -> float:
        start = time.perf_counter()
        run(addresses, worker.stream)
        worker.drain()
        return time.perf_counter() - start

    with contextlib.closing(worker.bind(key, plain.profile)) as profiled:
        profiled.execution.profiler = _profiler = Profiler()
        # Plain runs are queued first. An idle GPU would count each launch's wait as layer time.
        slow, quick = (min(seconds(run), seconds(run)) for run in (profiled.enqueue, plain.launch))
        times.clear()
        for _ in range(runs):
            for _ in range(math.ceil(slow / quick)):
                plain.launch(addresses, worker.stream)
            seconds(profiled.enqueue)
        nodes = {layer.name: list(layer.nodes) for layer in plan.layers(profiled.execution)}
    return [(nodes.get(layer, []), layer, statistics.median(t)) for layer, t in times.items()]
