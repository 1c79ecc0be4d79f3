"""All that this TensorRT cannot take in a graph, found before the build and listed at once."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from trtsmith.compile.advice import PLUGIN, REPLACE, WaysRound, advice_on
from trtsmith.compile.builder import Builder
from trtsmith.compile.capability import can_suppress
from trtsmith.compile.parser_gaps import misread
from trtsmith.errors import BuildError
from trtsmith.graph import loops
from trtsmith.graph.describe import QUANTISING, bodies, constant, is_collection
from trtsmith.graph.tidy import drop_unused
from trtsmith.passes.lowerings.padding.makers import SIZED_BY_DATA
from trtsmith.passes.lowerings.runtime_only import is_onnx_runtimes
from trtsmith.passes.repairs.foreign_quantisation import is_foreign
from trtsmith.runtime.tensorrt.messages import Fault, advice_for

log = logging.getLogger(__name__)

_ROUNDS = 40
_LARGEST_K = 3840
_LACKING = "is not supported in|No importer|failed to load|Plugin not found|the plugin registry"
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
    for node in misread(model, version) if (version := builder.toolchain.parser_version) else ():
        why = "This TensorRT's parser would sample the nearest pixel in place of a cubic."
        advice = "Export the model at opset 19 or below, and in another precision than bf16."
        found[str(node.name)] = Blocker(str(node.name), node.op_type, why, advice)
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
        lacking = SIZED_BY_DATA & {fault.operator for fault in faults}
        for name, node in originals.items():  # A detector has hundreds, and each stops the parser.
            if node.op_type in lacking and name not in found:
                found[name] = _explain(Fault(name, "", ""), node, model)
                fresh.append(name)
    order = {name: index for index, name in enumerate(originals)}
    return sorted(found.values(), key=lambda blocker: order.get(blocker.node, -1))


def advised(blockers: Sequence[Blocker], ways: WaysRound) -> list[Blocker]:
    """Add the options that get past each."""
    names = [each.node for each in blockers]
    return [
        replace(each, advice=" ".join([each.advice, *ways.of(each.node, each.advice, names)]))
        for each in blockers
    ]


def refuse_blockers(builder: Builder, blockers: Sequence[Blocker], ways: WaysRound) -> None:
    if not blockers:
        return
    alike: dict[tuple[str, str, str], list[str]] = {}
    for each in advised(blockers, ways):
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
                yield Blocker(name, operator, why, "Lower K in the model.")
        elif operator == "GlobalLpPool" and node.attributes.get_int("p", 2) % 2:
            yield Blocker(name, operator, "TensorRT keeps the signs in an odd norm.", REPLACE)
        elif is_foreign(node):
            why = "TensorRT quantizes only to signed types with a zero point of 0."
            yield Blocker(name, operator, why, _FLOAT_MODEL)
        elif is_onnx_runtimes(node):  # The parser ignores domains, and no type is inferred past it.
            why = "It is ONNX Runtime's own operator, in a form that cannot be written in others."
            yield Blocker(name, operator, why, "Build from the model as it was before optimising.")
        elif loops.collected(node) and not loops.only_counts(node, model):
            yield Blocker(name, operator, loops.FAULT, loops.ADVICE)


def _explain(fault: Fault, node: ir.Node | None, model: ir.Model) -> Blocker:
    why = fault.message
    if node is None:
        advice = advice_for(why) or "Change that in the model."
        return Blocker(fault.node, fault.operator, why, advice)
    advice = advice_on(why, node, model)
    if node.op_type in SIZED_BY_DATA:
        why = "The size of its result depends on the data, which this TensorRT cannot do here."
        advice = "Run it outside the engine."
    elif any(map(is_collection, (*node.inputs, *node.outputs))):
        why = "TensorRT has no sequences or optional values, and this one cannot become tensors."
        advice = "In the model, only append to lists, and replace None with a tensor and a flag."
    elif node.domain == "com.microsoft":
        why, advice = "It is ONNX Runtime's own operator, which TensorRT lacks.", REPLACE
    elif not onnx.defs.has(node.op_type, node.domain) and "create the plugin" not in why:
        why = f"It is no standard operator (domain {node.domain!r}), and no plugin provides it."
        advice = PLUGIN
    elif why == "false." or re.search(_LACKING, why):
        why, advice = "This TensorRT lacks the operator.", REPLACE
    if node.op_type in QUANTISING and advice == REPLACE:
        advice = _FLOAT_MODEL
    return Blocker(fault.node, node.op_type, why, advice)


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
                    like = (
                        value if value.shape is not None else next(filter(None, node.inputs), value)
                    )
                    shape = ir.Shape([n if isinstance(n, int) else None for n in like.shape or ()])
                    dtype = value.dtype or like.dtype or ir.DataType.FLOAT
                    graph.inputs.append(stand_in := ir.val(f"{value.name}/cut", dtype, shape))
                    value.replace_all_uses_with(stand_in)
            for value in filter(None, node.inputs):  # So that what feeds it is still parsed.
                made = value.producer() and value.shape is not None and not is_collection(value)
                if made and value not in graph.outputs:
                    graph.outputs.append(value)
    drop_unused(model)
    return not wanted and bool(graph.outputs)
