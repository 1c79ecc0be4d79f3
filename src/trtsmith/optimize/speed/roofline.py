"""The least time that a layer could take: that of its arithmetic, or of moving its bytes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtsmith.core.shapes import Shapes
from trtsmith.formats.records import Work
from trtsmith.graph.names import MARK
from trtsmith.graph.tidy import inferred_shapes
from trtsmith.passes.precision.account import operations
from trtsmith.runtime.cuda import check, driver

# Dense FP16 operations on one multiprocessor's tensor cores in one cycle, by compute capability.
_PER_CYCLE = {"sm80": 2048, "sm87": 2048, "sm90": 4096, "sm100": 8192, "sm103": 8192}
_USUAL_PER_CYCLE = 1024
_RATES = {"fp32": 0.5, "int8": 2.0, "fp8": 2.0}  # Against FP16.
_LEAST_SECONDS = 2e-6  # What any kernel takes inside a CUDA graph.


@dataclass(frozen=True)
class Limits:
    """A GPU's peak rates, in each second."""

    operations: float
    bytes: float

    @classmethod
    def of(cls, index: int, target: str) -> "Limits":
        device = check(driver.cuDeviceGet(index))
        cores, kilohertz, memory_kilohertz, bits = (
            check(driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, name), device))
            for name in (
                "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
                "CU_DEVICE_ATTRIBUTE_CLOCK_RATE",
                "CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE",
                "CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH",
            )
        )
        per_cycle = _PER_CYCLE.get(target, _USUAL_PER_CYCLE)
        return cls(cores * per_cycle * kilohertz * 1e3, 2 * memory_kilohertz * 1e3 * bits / 8)

    def seconds(
        self, nodes: Iterable[str], work: Mapping[str, Work], precision: str, scale: float = 1
    ) -> float | None:
        """Return the roofline of a layer that fuses these nodes, or None if it is unknown.

        `scale` is the size of the inputs against that for which the work was counted.
        """
        known = [work[name] for name in nodes if name in work]
        if not known or not (self.operations and self.bytes):
            return None
        counted, activations, weights = zip(*known, strict=True)
        moved = (scale * max(activations) + sum(weights)) * (4 if precision == "fp32" else 2)
        computing = scale * sum(counted) / (self.operations * _RATES.get(precision, 1))
        return max(computing, moved / self.bytes, _LEAST_SECONDS)


def work_of(model: ir.Model, inputs: Shapes) -> dict[str, Work]:
    """Count what each node of a tidy graph does at these shapes, as far as inference tells."""
    shapes, work = inferred_shapes(model, inputs), dict[str, Work]()
    for node in model.graph:
        values = [value for value in (*node.inputs, *node.outputs) if value]
        if all(value.name in shapes for value in values) and (count := operations(node, shapes)):
            sizes = [(math.prod(shapes[str(v.name)]), v.const_value is None) for v in values]
            activations, weights = (sum(n for n, x in sizes if x == side) for side in (True, False))
            name = str(node.name).partition(MARK)[0]  # As an engine's layers name it.
            before = work.get(name, Work(0, 0, 0))
            work[name] = Work(
                before.operations + count,
                max(before.activations, activations),
                before.weights + weights,
            )
    return work
