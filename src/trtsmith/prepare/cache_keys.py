"""Hashes of arrays and of models, for the keys of the cache."""

import hashlib
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.verification.reference import Reference


def digest_of(sets: Iterable[Arrays]) -> str:
    digest = hashlib.sha256()
    for name, array in (item for arrays in sets for item in arrays.items()):
        digest.update(repr((name, array.dtype.name, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def behaviour_of(graph: ir.Model, reference: Reference, identity: str) -> str:
    """Hash a graph's nodes, its source's identity, and the answers, in which code shows too."""
    nodes = [(n.name, n.op_type, [v.name for v in n.outputs]) for n in graph.graph.all_nodes()]
    calls = (side for call in reference.outputs.calls for side in (call.inputs, call.outputs))
    return hashlib.sha256(f"{identity} {nodes} {digest_of(calls)}".encode()).hexdigest()
