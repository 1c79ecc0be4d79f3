"""Runs TensorRT engines. Nothing here imports onnx or ONNX Runtime."""
