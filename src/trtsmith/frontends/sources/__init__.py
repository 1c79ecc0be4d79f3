"""A source is the user's model: it gives an ONNX graph, and a runner of the original."""
