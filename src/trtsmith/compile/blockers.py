"""All that this TensorRT cannot take in a graph, found before the build and listed at once."""

import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.compile.capability import can_suppress
from trtsmith.errors import BuildError
from trtsmith.graph import loops
from trtsmith.graph.describe import QUANTISING, bodies, constant
from trtsmith.graph.tidy import drop_unused
from trtsmith.lowerings.runtime_only import is_onnx_runtimes
from trtsmith.repairs.foreign_quantisation import is_foreign
from trtsmith.tensorrt.messages import Fault, advice_for

log = logging.getLogger(__name__)

_ROUNDS = 40
_LARGEST_K = 3840
_SIZED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_FLOAT_MODEL = "Build from the float model, with --precision int8 and --data."


@dataclass(frozen=True)
class Blocker:
    node: str
    operator: str
    why: str
    advice: str


def find_blockers(builder: Builder, model: ir.Model) -> list[Blocker]:
    """List them all. The parser stops at some, so those are cut out and the rest parsed again."""
    found = {blocker.node: blocker for blocker in known_blockers(model)}
    suppressing = [node for node in model.graph.all_nodes() if node.op_type == "NonMaxSuppression"]
    if suppressing and not can_suppress(builder):  # The parser takes it in any case.
        for node in suppressing:
            found[str(node.name)] = _explain(Fault(str(node.name), "", ""), node, model)
    log.info("Looking for what %s cannot take", builder.toolchain.title)
    originals = {str(node.name): node for node in model.graph.all_nodes()}
    rest, fresh = model.clone(), list(found)
    for _ in range(_ROUNDS):
        if not _bypass(rest, fresh):
            break
        faults = [fault for fault in builder.parse(rest) if fault.node not in found]
        if found:  # What names no node may be about the inputs that stand in for others.
            faults = [fault for fault in faults if fault.node in originals]
        if not (fresh := [fault.node for fault in faults]):
            break
        for fault in faults:
            found.setdefault(fault.node, _explain(fault, originals.get(fault.node), model))
    order = {name: index for index, name in enumerate(originals)}
    return sorted(found.values(), key=lambda blocker: order.get(blocker.node, -1))


def refuse_blockers(builder: Builder, model: ir.Model) -> None:
    if not (blockers := find_blockers(builder, model)):
        return
    alike: dict[tuple[str, str, str], list[str]] = {}
    for each in blockers:
        alike.setdefault((each.operator, each.why, each.advice), []).append(repr(each.node))
    lines = [
        (f"  node {', '.join(nodes)} ({operator}): " if operator else "  ") + f"{why}\n    {advice}"
        for (operator, why, advice), nodes in alike.items()
    ]
    raise BuildError(
        "\n".join([f"{builder.toolchain.title} cannot take these parts of the model:", *lines])
    )


def known_blockers(model: ir.Model) -> Iterator[Blocker]:
    """Yield those that the parser lets through, to fail later or to give a wrong engine."""
    for node in model.graph.all_nodes():
        name, operator = str(node.name), node.op_type
        if operator == "TopK":
            k = constant(node.inputs[1]) if len(node.inputs) > 1 else node.attributes.get_int("k")
            if k is not None and (k := int(np.max(k))) > _LARGEST_K:
                why = f"K is {k}, and TensorRT takes at most {_LARGEST_K}."
                yield Blocker(name, operator, why, f"Lower K in the model. {_cut(node, model)}")
        elif is_foreign(node):
            why = "TensorRT quantises only to signed types with a zero point of 0."
            yield Blocker(name, operator, why, _FLOAT_MODEL)
        elif is_onnx_runtimes(node):  # The parser ignores domains, and no type is inferred past it.
            why = "It is ONNX Runtime's own operator, in a form that cannot be written in others."
            yield Blocker(name, operator, why, "Build from the model as it was before optimising.")
        elif loops.collected(node) and not loops.only_counts(node, model):
            yield Blocker(name, operator, loops.FAULT, loops.ADVICE)


def _explain(fault: Fault, node: ir.Node | None, model: ir.Model) -> Blocker:
    why, advice = fault.message, advice_for(fault.message)
    if node is None:
        return Blocker(fault.node, fault.operator, why, advice or "Change that in the model.")
    if node.op_type in QUANTISING:
        advice = advice or _FLOAT_MODEL
    if node.op_type in _SIZED_BY_DATA:
        why = "The size of its result depends on the data, which this TensorRT cannot do here."
        advice = f"Run it outside the engine. {_cut(node, model)}"
    elif node.domain and "create the plugin" not in why:
        why = f"It is no standard operator (domain {node.domain!r}), and no plugin provides it."
        advice = f"Load its library with --plugin. {_cut(node, model)}"
    elif why == "false." or re.search("is not supported in|No importer|failed to load", why):
        why = "This TensorRT lacks the operator."
    advice = advice or f"Replace it in the model. {_cut(node, model)}"
    return Blocker(fault.node, node.op_type, why, advice.strip())


def _cut(node: ir.Node, model: ir.Model) -> str:
    computed = [str(value.name) for value in node.inputs if value and value.producer()]
    if node.graph is not model.graph or not computed:
        return ""
    return "To stop before it: " + " ".join(f"--cut-at {shlex.quote(name)}" for name in computed)


def _bypass(model: ir.Model, names: Sequence[str]) -> bool:
    """Let new inputs stand for the nodes' results. False if there is nothing left to parse."""
    graph, wanted = model.graph, set[str | None](names)
    for node in list(graph):
        within = {node.name, *(each.name for body in bodies(node) for each in body.all_nodes())}
        if not within.isdisjoint(wanted):
            wanted -= within
            for value in node.outputs:
                while value in graph.outputs:
                    graph.outputs.remove(value)
                if value.uses():
                    like = value if value.shape is not None else node.inputs[0] or value
                    shape = ir.Shape([n if isinstance(n, int) else None for n in like.shape or ()])
                    dtype = value.dtype or like.dtype or ir.DataType.FLOAT
                    graph.inputs.append(stand_in := ir.val(f"{value.name}/cut", dtype, shape))
                    value.replace_all_uses_with(stand_in)
            for value in filter(None, node.inputs):  # So that what feeds it is still parsed.
                if value.producer() and value not in graph.outputs and value.shape is not None:
                    graph.outputs.append(value)
    drop_unused(model)
    return not wanted and bool(graph.outputs)
