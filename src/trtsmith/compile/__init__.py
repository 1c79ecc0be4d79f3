"""A graph made into a plan by TensorRT's builder."""
