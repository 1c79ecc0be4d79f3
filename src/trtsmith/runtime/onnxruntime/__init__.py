"""Graphs run on ONNX Runtime: whole, cut short, or a node at a time."""
