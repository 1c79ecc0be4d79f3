"""What is refused at once, before it can exhaust time or memory. Real models stay far below."""

import math
from collections.abc import Iterable
from pathlib import Path

import onnx

from trtsmith.core.shapes import Shapes
from trtsmith.errors import InputError

MAX_FILE_BYTES = 2**31 - 1  # Protobuf's own limit.
MAX_WEIGHT_BYTES = 64 << 30
MAX_NODES = 500_000
MAX_NESTING = 24  # Of subgraphs and functions together.
MAX_TENSOR_BYTES = 16 << 30


def check_file(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(
            f"'{path}' has {size / 2**30:.3g} GiB, and an ONNX file can have at most 2. "
            "Export the model with its weights in external data."
        )


def check_structure(model: onnx.ModelProto, path: Path) -> None:
    """Refuse too many or too deep nodes, counted as if every function were inlined."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    counted: dict[tuple, int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise InputError(
                f"'{path}' nests subgraphs or functions more than {MAX_NESTING} deep, or has a "
                "function that calls itself. Flatten the model, and export it again."
            )
        total = 0
        for node in nodes:
            bodies = (a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH)
            total += 1 + sum(count(body.node, depth + 1) for body in bodies)
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if (key, depth) not in counted:
                    counted[key, depth] = count(functions[key].node, depth + 1)
                total += counted[key, depth]
            if total > MAX_NODES:
                raise InputError(
                    f"'{path}' has more than {MAX_NODES:,} nodes. If a loop was unrolled, export "
                    "one step of it."
                )
        return total

    count(model.graph.node, 0)


def check_weights(total: int, path: Path) -> None:
    if total > MAX_WEIGHT_BYTES:
        raise InputError(
            f"'{path}' declares {total / 2**30:.3g} GiB of weights, and at most "
            f"{MAX_WEIGHT_BYTES >> 30} GiB are taken. Split the model."
        )


def check_tensors(shapes: Shapes) -> None:
    """Refuse too large a tensor among `shapes`, those at the range's maximum."""
    for name, shape in shapes.items():
        if (size := 4 * math.prod(shape)) > MAX_TENSOR_BYTES:
            raise InputError(
                f"At the range's maximum, {name!r} has shape {shape}, which is {size / 2**30:.3g} "
                f"GiB in FP32. One tensor may take {MAX_TENSOR_BYTES >> 30}. Lower the maximum."
            )
