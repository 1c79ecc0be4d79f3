"""Precision lives in the graph: casts, Q/DQ nodes, and the search for what stays wide."""
