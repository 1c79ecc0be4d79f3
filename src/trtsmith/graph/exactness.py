"""Marks the nodes that must keep every digit, so that no precision narrows them."""

import onnx_ir as ir

_KEY = "trtsmith.wide"


def keep_wide(node: ir.Node, reason: str) -> None:
    node.metadata_props[_KEY] = reason


def why_wide(node: ir.Node) -> str | None:
    return node.metadata_props.get(_KEY)
