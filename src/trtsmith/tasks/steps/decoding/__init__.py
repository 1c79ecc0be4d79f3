"""Turns a model's own outputs into answers. Each file holds one kind, as a graph and in NumPy.

`reference` also gives the evidence by which `verification/decoded.py` tells a tie from a fault.
Nothing here imports onnx.
"""

from types import ModuleType

from trtsmith.tasks.steps.decoding import boxes, classes, mask, text

DECODERS: dict[str, ModuleType] = {"boxes": boxes, "classes": classes, "mask": mask, "text": text}
