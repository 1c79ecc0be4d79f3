"""What every part builds on: tensors, shapes, files, child processes and the cache."""
