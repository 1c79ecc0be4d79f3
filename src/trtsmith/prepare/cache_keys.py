"""The hash of a model, for the keys of the cache."""

import hashlib

import onnx_ir as ir

from trtsmith.core.arrays import digest_of
from trtsmith.verification.reference import Reference


def behaviour_of(graph: ir.Model, reference: Reference, identity: str) -> str:
    """Hash a graph's nodes, its source's identity, and the answers, in which code shows too."""
    nodes = [(n.name, n.op_type, [v.name for v in n.outputs]) for n in graph.graph.all_nodes()]
    calls = (side for call in reference.outputs.calls for side in (call.inputs, call.outputs))
    return hashlib.sha256(f"{identity} {nodes} {digest_of(calls)}".encode()).hexdigest()
