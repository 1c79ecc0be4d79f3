"""What a build leaves on disk: the plan and its manifest. Nothing here imports onnx."""
