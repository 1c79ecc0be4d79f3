"""An engine's time by layer, under the names of the nodes that each layer was fused from."""

import json
import re
import statistics
from typing import Any

from trtsmith.runtime.lane import Lane
from trtsmith.runtime.program import Program
from trtsmith.runtime.slot import Slot
from trtsmith.shapes import Shapes, choose_profile


def time_layers(
    program: Program, lane: Lane, shapes: Shapes, runs: int
) -> list[tuple[list[str], str, float]]:
    """Profile on the inputs in the lane's buffers. A profiler cannot be taken off a context again,
    so this uses one of its own.
    """
    times: dict[str, list[float]] = {}

    class Profiler(program.trt.api.IProfiler):  # type: ignore[name-defined]
        def report_layer_time(self, layer: str, milliseconds: float) -> None:
            times.setdefault(layer, []).append(milliseconds / 1e3)

    profile = choose_profile(program.profiles, shapes)
    slot = Slot(program, lane.create_context(profile), profile, shapes)
    slot.context.profiler = profiler = Profiler()
    for _ in range(runs):
        slot.enqueue(lane.buffers(slot), lane.stream)
        lane.drain()
    del profiler
    nodes = _nodes_by_layer(program, slot.context)
    return [(nodes.get(layer, []), layer, statistics.median(t)) for layer, t in times.items()]


def _nodes_by_layer(program: Program, context: Any) -> dict[str, list[str]]:
    """Plans built without detailed verbosity list only their layers' names."""
    inspector = program.engine.create_engine_inspector()
    inspector.execution_context = context
    text = inspector.get_engine_information(program.trt.api.LayerInformationFormat.JSON)
    program.require(text, "describe the engine")
    return {
        layer["Name"]: re.findall(
            r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX|$)", layer.get("Metadata", "")
        )
        for layer in json.loads(text, strict=False)["Layers"]
        if isinstance(layer, dict)
    }
