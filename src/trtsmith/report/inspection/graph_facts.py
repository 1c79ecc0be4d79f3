"""What `inspect` says of an ONNX file."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.compile.advice import WaysRound
from trtsmith.compile.blockers import Blocker, advised, known_blockers
from trtsmith.compile.builder import Builder
from trtsmith.core.shapes import Profile, Range, Shapes, corner, resolve_profiles
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import BuildError, InputError, UnavailableError
from trtsmith.formats.options.commands import InspectSpec
from trtsmith.formats.options.groups import BuilderSettings, ModelOptions
from trtsmith.formats.records import Repair
from trtsmith.frontends.sources.opening import open_source
from trtsmith.graph import io
from trtsmith.graph.describe import every_node, loose_spec
from trtsmith.graph.tidy import inferred_shapes, tidy
from trtsmith.passes.precision.account import operations
from trtsmith.passes.repairs import repaired
from trtsmith.passes.repairs.distinct_outputs import distinct_outputs
from trtsmith.passes.repairs.narrow_floats import narrow_floats
from trtsmith.prepare.lowering import lower_blockers
from trtsmith.report.size.accounting import MEASURED, Part, Size
from trtsmith.runtime.cuda import find_gpu

_LARGEST_WEIGHTS = 5
_NEEDED_BYTES = 64 << 10  # Smaller weights may be shapes or settings, and so are read.


@dataclass(frozen=True)
class Weight:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    first_values: tuple[float, ...] | None = None
    range: tuple[float, float] | None = None


@dataclass(frozen=True)
class NodeFacts:
    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Arithmetic:
    shapes: Shapes
    operations: int  # Two for each product that is summed, and else one an element.
    uncounted_nodes: int  # Those whose shapes cannot be inferred.


@dataclass(frozen=True)
class GraphFacts:
    path: Path
    ir_version: int
    opsets: dict[str, int]
    producer: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    operators: dict[str, int]
    size: Size
    weights: tuple[Weight, ...]  # The largest; or on request all, with their values.
    nodes: tuple[NodeFacts, ...]
    arithmetic: Arithmetic | None
    repairs: tuple[Repair, ...]
    blockers: tuple[Blocker, ...]
    notes: tuple[str, ...]
    kind: str = "onnx"

    @property
    def is_ready(self) -> bool:
        return not self.blockers

    @property
    def verdict(self) -> str:
        count = len(self.blockers)
        return f"Unsupported nodes: {count}" if count else "No unsupported node was found"

    def summary(self) -> list[str]:
        opsets = ", ".join(f"{domain} {version}" for domain, version in self.opsets.items())
        return [f"ONNX, IR version {self.ir_version}, opsets {opsets}, from {self.producer}"]


def graph_facts(path: Path, given: InspectSpec) -> GraphFacts:
    model = io.read_model(path)
    nodes = every_node(model)
    inputs = tuple(loose_spec(value) for value in model.graph.inputs if not value.is_initializer())
    weights = sorted(_weights(model), key=lambda tensor: -tensor.nbytes)
    listed = weights if given.weight_values else weights[:_LARGEST_WEIGHTS]
    profiles, notes = _profiles(inputs, given)
    try:
        exported, repairs = _exported(path, model, profiles, given)
        ready, more = repaired(exported, profiles)
        repairs += more
        arithmetic = _arithmetic(ready, corner(profiles[0], "opt")) if profiles else None
        lowered, blockers = _lowering(ready, profiles, given, notes)
        repairs += lowered
        blockers = advised(blockers, WaysRound(exported, model))
    except (InputError, BuildError) as error:
        repairs, arithmetic = [], None
        blockers = [Blocker("", "", str(error), "No build can start before that is mended.")]
    return GraphFacts(
        path=path,
        ir_version=model.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        producer=f"{model.producer_name or 'unknown'} {model.producer_version or ''}".strip(),
        inputs=inputs,
        outputs=tuple(map(loose_spec, model.graph.outputs)),
        operators=dict(collections.Counter(node.op_type for node in nodes).most_common()),
        size=_size([path, *io.weight_files(model)], weights),
        weights=tuple(_weight(tensor, given.weight_values) for tensor in listed),
        nodes=tuple(map(_node, nodes if given.nodes else ())),
        arithmetic=arithmetic,
        repairs=tuple(repairs),
        blockers=tuple(blockers),
        notes=tuple(notes),
    )


def _exported(
    path: Path, model: ir.Model, profiles: Sequence[Profile], given: InspectSpec
) -> tuple[ir.Model, list[Repair]]:
    """Return the tidy graph that a build would start from, and what was done to get it."""
    if given.operators:
        with open_source(
            path, ModelOptions(operators=given.operators, python=given.python)
        ) as source:
            graph = source.export(profiles or resolve_profiles(source.inputs), None)
            return tidy(graph.model, profiles), list(graph.repairs)
    distinct = distinct_outputs(_without_large_weights(model))
    wide = narrow_floats(distinct.model)
    return tidy(wide.model, profiles), [*distinct.repairs, *wide.repairs]


def _weights(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    yield from io.weights(model)
    for node in model.graph.all_nodes():
        tensor = node.attributes.get_tensor("value") if node.op_type == "Constant" else None
        if tensor is not None:
            tensor.name = node.outputs[0].name
            yield tensor


def _profiles(
    inputs: Sequence[TensorSpec], given: InspectSpec
) -> tuple[Sequence[Profile], list[str]]:
    if given.shapes or given.batch is not None:
        return resolve_profiles(inputs, given.shapes, given.batch), []
    if all(isinstance(size, int) for spec in inputs for size in spec.shape):
        return resolve_profiles(inputs), []
    if any(not isinstance(size, int) for spec in inputs for size in spec.shape[1:]):
        return (), ["Give --shape to count the arithmetic, and to see which branches would fold."]
    batch = Range(1, 1, 2)  # So that nothing is folded as if the batch were fixed.
    return resolve_profiles(inputs, None, None, {s.name: (batch,) for s in inputs}), []


def _without_large_weights(source: ir.Model) -> ir.Model:
    # Zeros stand in for them, as their values decide nothing here.
    model = source.clone()
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        stored = value.const_value
        if isinstance(stored, ir.ExternalTensor) and stored.nbytes > _NEEDED_BYTES:
            zeros = np.zeros(stored.shape.numpy(), stored.dtype.numpy())
            value.const_value = ir.Tensor(zeros, stored.dtype, name=stored.name)
    return model


def _arithmetic(model: ir.Model, at: Shapes) -> Arithmetic:
    shapes = inferred_shapes(model, at)
    known = [
        node
        for node in model.graph
        if all(value.name in shapes for value in (*node.inputs, node.outputs[0]) if value)
    ]
    total = sum(operations(node, shapes) for node in known)
    return Arithmetic(at, total, len(model.graph) - len(known))


def _lowering(
    model: ir.Model, profiles: Sequence[Profile], given: InspectSpec, notes: list[str]
) -> tuple[Sequence[Repair], Sequence[Blocker]]:
    """Return what a build would lower, and what would still block it."""
    try:
        with Builder(BuilderSettings(), find_gpu(), given.plugins) as builder:
            found = lower_blockers(builder, model, profiles)
            return found.repairs, found.blockers
    except UnavailableError as error:
        notes.append(f"Only the best-known unsupported operators were looked for. {error}")
        return (), list(known_blockers(model))


def _size(files: Sequence[Path], weights: Sequence[ir.TensorProtocol]) -> Size:
    total = sum(file.stat().st_size for file in files)
    by_type: collections.Counter[str] = collections.Counter()
    for tensor in weights:
        by_type[tensor.dtype.numpy().name] += tensor.nbytes
    parts, room = [], total
    for dtype, size in by_type.most_common():  # Small integers may be stored more tightly.
        parts.append(Part(f"{dtype} weights", min(size, room), MEASURED, "the graph's tensors"))
        room -= parts[-1].bytes
    return Size(total, (*parts, Part("graph", room, MEASURED, "nodes, names and padding")))


def _weight(tensor: ir.TensorProtocol, with_values: bool) -> Weight:
    facts = str(tensor.name), tensor.dtype.numpy().name, tuple(tensor.shape.numpy()), tensor.nbytes
    if not with_values or not tensor.size or tensor.dtype == ir.DataType.STRING:
        return Weight(*facts)
    array = tensor.numpy().ravel()
    return Weight(*facts, tuple(map(float, array[:5])), (float(array.min()), float(array.max())))


def _node(node: ir.Node) -> NodeFacts:
    def shown(value: Any) -> Any:
        if isinstance(value, ir.Graph):
            return f"a graph of {len(value)} nodes"
        if isinstance(value, ir.TensorProtocol):
            return f"a {value.dtype.name.lower()} tensor of shape {value.shape}"
        if isinstance(value, list | tuple):
            return [shown(item) for item in value]
        return value if isinstance(value, int | float | str) else str(value)

    taken, given = (
        tuple(v.name or "" if v else "" for v in vs) for vs in (node.inputs, node.outputs)
    )
    attributes = {name: shown(attribute.value) for name, attribute in node.attributes.items()}
    return NodeFacts(node.name or given[0], node.op_type, taken, given, attributes)
