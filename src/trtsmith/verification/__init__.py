"""Compares a model's outputs with those of its source, and finds where they diverge."""
