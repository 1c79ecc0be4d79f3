"""Paddle's models."""
