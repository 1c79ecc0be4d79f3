"""The options, and what is stored on disk. Nothing here imports onnx."""
