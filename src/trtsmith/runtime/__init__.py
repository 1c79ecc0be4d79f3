"""Runners, which map named arrays to named arrays: TensorRT and ONNX Runtime."""
