"""What tells whether an engine still stands for a call of its module."""
