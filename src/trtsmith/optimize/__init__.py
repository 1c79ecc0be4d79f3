"""Searches for the fastest engine of a prepared graph that still verifies."""
