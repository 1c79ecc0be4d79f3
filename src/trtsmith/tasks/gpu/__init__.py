"""Decodes and prepares pictures on the GPU of the engine that takes them."""
