"""Folders that a library of the Hugging Face hub saved. Each library has a file of its name."""
