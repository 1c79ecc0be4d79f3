"""A model of transformers that generates, as the parts of a bundle. It needs PyTorch."""
