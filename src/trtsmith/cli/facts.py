"""What `inspect` found, for a person to read."""

import collections
from typing import TYPE_CHECKING

from rich.console import Console

from trtsmith.cli.terminal import notes, say, table
from trtsmith.core.shapes import spell
from trtsmith.core.tensors import some_names
from trtsmith.core.units import axes_in_words, size_in_words

if TYPE_CHECKING:
    from trtsmith.report.inspection.bundle_facts import BundleFacts
    from trtsmith.report.inspection.engine_facts import EngineFacts
    from trtsmith.report.inspection.graph_facts import GraphFacts
    from trtsmith.report.size.accounting import Size


def show_inspect(console: Console, facts: "GraphFacts | EngineFacts | BundleFacts") -> None:
    (_show_bundle if facts.kind == "bundle" else _show_model)(console, facts)  # type: ignore[arg-type]


def _show_bundle(console: Console, facts: "BundleFacts") -> None:
    say(console, f"{facts.path} ({size_in_words(facts.size_bytes)})", "bold")
    say(console, f"  Its task is {facts.task!r}, and its parts are {', '.join(facts.parts)}.")
    notes(console, facts.notes)
    for part in facts.parts.values():
        say(console, "")
        _show_model(console, part)


def _show_model(console: Console, facts: "GraphFacts | EngineFacts") -> None:
    say(console, f"{facts.path} ({size_in_words(facts.size.total_bytes)})", "bold")
    for line in (*facts.summary()[:1], f"{facts.verdict}.", *facts.summary()[1:]):
        say(console, f"  {line}")
    for role, specs in (("Input", facts.inputs), ("Output", facts.outputs)):
        for spec in specs:
            say(console, f"  {role} {spec.name!r}: {spec.dtype} {axes_in_words(spec.shape)}")
    (_show_graph if facts.kind == "onnx" else _show_engine)(console, facts)  # type: ignore[arg-type]
    notes(console, facts.notes)


def _show_size(console: Console, size: "Size") -> None:
    say(console, "\nWhere the bytes go", "bold")
    rows = (
        [size_in_words(p.bytes), f"{p.bytes / size.total_bytes:.1%}", p.cause, p.basis]
        for p in size.parts
    )
    table(console, [">size", ">share", "cause", "basis"], rows)
    if size.grew_most:
        say(console, "\nLayers that grew most", "bold")
        grown = ([size_in_words(g.bytes), some_names(g.nodes), g.why] for g in size.grew_most)
        table(console, [">by", "nodes", "why"], grown)
    if size.remedies:
        say(console, "\nRemedies", "bold")
        remedies = ([size_in_words(r.saves_bytes), r.basis, r.action] for r in size.remedies)
        table(console, [">saves", "basis", "action"], remedies)


def _show_graph(console: Console, facts: "GraphFacts") -> None:
    counts = ", ".join(f"{operator} {count}" for operator, count in facts.operators.items())
    say(console, f"  {sum(facts.operators.values())} nodes: {counts}")
    if counted := facts.arithmetic:
        at = "; ".join(f"{name!r} {axes_in_words(shape)}" for name, shape in counted.shapes.items())
        unknown = f", without {counted.uncounted_nodes} nodes" if counted.uncounted_nodes else ""
        say(console, f"  {counted.operations / 1e9:.4g} GFLOP at {at}{unknown}")
    _show_size(console, facts.size)
    say(console, "\nWeights, largest first", "bold")
    for weight in facts.weights:
        described = f"{weight.dtype} {axes_in_words(weight.shape)}, {size_in_words(weight.bytes)}"
        say(console, f"  {weight.name!r}: {described}")
        if weight.first_values and weight.range:
            first = " ".join(f"{value:.4g}" for value in weight.first_values)
            say(console, f"    {first} ..., from {weight.range[0]:.4g} to {weight.range[1]:.4g}")
    for node in facts.nodes:
        say(console, f"Node {node.name!r} ({node.operator}) {node.attributes or ''}", "bold")
        say(console, f"  {list(node.inputs)} -> {list(node.outputs)}")
    for repair in facts.repairs:
        say(console, f"Would be repaired: {repair.description}")
    for each in facts.blockers:
        where = f"node {each.node!r} ({each.operator}): " if each.node else ""
        say(console, f"Blocks a build: {where}{each.why}\n  {each.advice}", "red")


def _show_engine(console: Console, facts: "EngineFacts") -> None:
    for index, profile in enumerate(facts.profiles):
        ranges = "; ".join(f"{name!r} {spell(axes)}" for name, axes in profile.items())
        say(console, f"  Profile {index}: {ranges}")
    if facts.metadata:
        say(console, f"  Metadata: {facts.metadata}")
    if facts.layers:
        counts = collections.Counter(layer.precision or "unstated" for layer in facts.layers)
        listed = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        say(console, f"  {len(facts.layers)} layers, by their inputs: {listed}")
    if facts.list_layers and facts.layers:
        rows = (
            [", ".join(x.nodes) or x.name, x.precision, x.tactic or x.kind] for x in facts.layers
        )
        table(console, ["nodes", "precision", "tactic"], rows)
    _show_size(console, facts.size)
