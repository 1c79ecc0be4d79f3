"""Comparing and timing, written against runners alone."""
