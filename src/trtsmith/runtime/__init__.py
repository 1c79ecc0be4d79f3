"""Runs engines and ONNX models. Only `onnxruntime/` imports onnx or ONNX Runtime."""
