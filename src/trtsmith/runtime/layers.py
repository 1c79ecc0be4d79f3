"""An engine's time by layer, under the names of the nodes that each layer was fused from."""

import math
import statistics
import time
from collections.abc import Callable

from trtsmith.runtime.lane import Lane
from trtsmith.runtime.program import Key, Program
from trtsmith.runtime.slot import Slot


def time_layers(
    program: Program, lane: Lane, key: Key, runs: int
) -> list[tuple[list[str], str, float]]:
    """Profile on the inputs in the lane's buffers. A profiler cannot be taken off a context again,
    so this uses one of its own.
    """
    times: dict[str, list[float]] = {}

    class Profiler(program.trt.api.IProfiler):  # type: ignore[name-defined]
        def report_layer_time(self, layer: str, milliseconds: float) -> None:
            times.setdefault(layer, []).append(milliseconds / 1e3)

    profile = program.profile_for(key)
    slot = Slot(program, lane.create_context(profile), profile, key)
    slot.context.profiler = profiler = Profiler()
    addresses, graphed = lane.buffers(slot), lane.slot(key)

    def seconds(work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        lane.drain()
        return time.perf_counter() - start

    def profiled() -> None:
        slot.enqueue(addresses, lane.stream)

    def plain() -> None:
        lane.launch(graphed, addresses, lane.stream)

    # Plain runs are queued first. An idle GPU would count the wait for each launch as layer time.
    backlog = math.ceil(
        min(seconds(profiled), seconds(profiled)) / min(seconds(plain), seconds(plain))
    )
    times.clear()
    for _ in range(runs):
        for _ in range(backlog):
            plain()
        seconds(profiled)
    del profiler
    nodes = {layer.name: list(layer.nodes) for layer in program.layers(slot.context)}
    return [(nodes.get(layer, []), layer, statistics.median(t)) for layer, t in times.items()]
