"""What `inspect` finds in an ONNX file or an engine."""
