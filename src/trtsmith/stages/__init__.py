"""The stages of the public jobs. Each takes values and returns values."""
