"""One `Task` for each kind of answer. Nothing here imports onnx or Pillow until it is used."""
