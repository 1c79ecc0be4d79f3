"""Finds the nodes that TensorRT computes wrongly, and a way round them."""
