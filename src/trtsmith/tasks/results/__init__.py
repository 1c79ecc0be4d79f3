"""What `run` does: calling a model on all of the data, and saving or drawing what it gives."""
