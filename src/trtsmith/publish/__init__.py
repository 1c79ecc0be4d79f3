"""Writes what is shipped: the plan or the graph, its manifest, and Triton's repositories."""
