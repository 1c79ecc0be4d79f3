"""What is done around a model: preparing images and volumes, on the CPU or in the graph."""
