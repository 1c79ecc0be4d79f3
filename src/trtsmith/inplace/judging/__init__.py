"""Runs the user's pipeline repeatably, and compares what it returns."""
