"""Makes an engine faster by measuring it: rooflines, and timed forms of its slowest layers."""
