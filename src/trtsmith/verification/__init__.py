"""Holds a model's outputs to those of its source, and finds where they part."""
