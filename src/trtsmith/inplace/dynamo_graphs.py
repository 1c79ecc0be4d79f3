"""Makes a module of one of Dynamo's graphs, which take their weights and sizes as arguments."""

from collections.abc import Sequence
from typing import Any

import torch


class Layout:
    """What each of a graph's arguments is, by its place."""

    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        self._graph = graph
        reason = getattr(graph, "compile_subgraph_reason", None)
        self.ends_at_a_break: bool = getattr(reason, "graph_break", False)
        self._nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self.weights = [place for place, each in enumerate(examples) if _is_weight(each)]
        traced = [node.meta.get("example_value") for node in self._nodes]
        axes = {
            str(size): (place, axis)
            for place, value in enumerate(traced)
            if isinstance(value, torch.Tensor)
            for axis, size in enumerate(value.shape)
            if isinstance(size, torch.SymInt)
        }
        self._sizes = {  # Dynamo's guards hold each to that axis of that tensor.
            place: axes[str(value)]
            for place, value in enumerate(traced)
            if isinstance(value, torch.SymInt) and str(value) in axes
        }
        taken = {*self.weights, *self._sizes}
        self.inputs = [place for place in range(len(examples)) if place not in taken]

    def module(self, arguments: Sequence[Any]) -> torch.nn.Module:
        """It shares these weights, and takes only the `inputs`."""
        graph, nodes = torch.fx.Graph(), self._nodes
        held = {f"weight_{place}": arguments[place] for place in self.weights}
        copies = {nodes[place]: graph.placeholder(nodes[place].name) for place in self.inputs}
        copies |= {nodes[place]: graph.get_attr(f"weight_{place}") for place in self.weights}
        for place, (tensor, axis) in self._sizes.items():
            copies[nodes[place]] = graph.call_method("size", (copies[nodes[tensor]], axis))
        for node in (each for each in self._graph.graph.nodes if each.op != "placeholder"):
            if node.op in ("get_attr", "call_module"):
                held[node.target] = torch.fx.graph_module._get_attr(self._graph, node.target)
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            copy.meta, copy.type = {}, None
        module = torch.fx.GraphModule(held, graph)
        for layer in module.modules():
            if isinstance(layer, torch.fx.GraphModule):  # Its mode has been traced in.
                layer.training = False
        return module


def _is_weight(value: Any) -> bool:
    """Dynamo marks a module's buffers as static."""
    return isinstance(value, torch.nn.Parameter) or (
        isinstance(value, torch.Tensor) and hasattr(value, "_dynamo_static_input_type")
    )
