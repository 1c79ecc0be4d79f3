"""Makes a source into a graph that TensorRT takes, and a reference to verify it against."""
