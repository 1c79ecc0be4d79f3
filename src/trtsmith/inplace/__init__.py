"""Puts engines into a live PyTorch pipeline. Only `results.py` can be imported without PyTorch."""
