"""ONNX graphs: reading, tidying, describing and rewriting."""
