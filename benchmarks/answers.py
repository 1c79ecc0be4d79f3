"""Hold --frames and --decode to the makers' own pipelines, on trained models.

DETR's objects in photographs are compared with those of transformers, and PaddleOCR's text with
that of ONNX Runtime after PaddleOCR's resize. The engines run where there is a GPU, and else the
graphs that TensorRT was given. It needs the packages of `verdicts.py`, and OpenCV.
"""

import argparse
import itertools
import math
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from strangers import MODELS, detr, ocr

import trtsmith
from trtsmith.runtime.cuda import find_gpu

_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "stereo_motorcycle", "camera")
_CONFIDENT = 0.7


def built(source: object, scratch: Path, pictures: list[np.ndarray], **options: object):
    """Build on every other picture, and return the answers for all."""
    (folder := scratch / "data").mkdir()
    for index, picture in enumerate(pictures[::2]):
        Image.fromarray(picture).save(folder / f"{index}.png")
    engine, graph = scratch / "model.engine", scratch / "model.onnx"
    options |= {"batch": 1, "layer_seconds": 0}
    trtsmith.build(source, engine, data=folder, save_onnx=graph, **options)
    with trtsmith.load(engine if find_gpu() else graph) as runner:
        print(f"Running on {runner.device}")
        return list(trtsmith.stream(runner, (picture[None] for picture in pictures)))


def objects(folder: Path, scratch: Path) -> str:
    import skimage.data
    import torch
    from transformers import AutoImageProcessor

    photos = (getattr(skimage.data, name)() for name in _PHOTOS)
    photos = (each[0] if isinstance(each, tuple) else each for each in photos)
    pictures = [np.asarray(Image.fromarray(each).convert("RGB")) for each in photos]
    model, processor = detr.DETR.source(folder).eval(), AutoImageProcessor.from_pretrained(folder)
    found = built(
        model, scratch, pictures, frames="300:480:512,400:640:768", decode="boxes", fit="aspect",
        short_side=800, resample="bilinear", mean=processor.image_mean, std=processor.image_std,
        shapes={"pixel_values": "1,3,512:800:1333,512:1066:1333"}, min_score=0.5,
    )  # fmt: skip
    matches = []
    for picture, ours in zip(pictures, found, strict=True):
        with torch.no_grad():
            outputs = model(processor(Image.fromarray(picture), return_tensors="pt").pixel_values)
        (theirs,) = processor.post_process_object_detection(outputs, 0.5, [picture.shape[:2]])
        theirs["boxes"] = theirs["boxes"].numpy().clip(0, picture.shape[1::-1] * 2)
        sides = [np.column_stack([x["labels"], x["scores"], x["boxes"]]) for x in (ours, theirs)]
        for rows, others in (sides, sides[::-1]):
            matches += [detr.has_match(row, others) for row in rows if row[1] >= _CONFIDENT]
    return f"DETR: {sum(matches)} of both sides' {len(matches)} confident boxes are on the other"


def text(folder: Path, scratch: Path) -> str:
    import cv2

    lines = [np.asarray(line.convert("RGB")) for line in ocr.lines_of(1)]
    found = built(
        source := ocr.RECOGNISER.source(folder), scratch, lines, frames="16:36:96,24:240:640",
        decode="text", shapes={"x": "1,3,48,32:320:1280"},
    )  # fmt: skip
    session = onnxruntime.InferenceSession(source)
    alphabet = ["", *session.get_modelmeta().custom_metadata_map["character"].splitlines(), " "]
    same = 0
    for line, ours in zip(lines, found, strict=True):
        scaled = cv2.resize(line, (math.ceil(48 * line.shape[1] / line.shape[0]), 48))
        (steps,) = session.run(None, {"x": np.float32(scaled / 127.5 - 1).transpose(2, 0, 1)[None]})
        theirs = "".join(alphabet[label] for label, _ in itertools.groupby(steps[0].argmax(1)))
        same += ours["text"] == theirs
        if ours["text"] != theirs:
            print(f"{ours['text']!r} in place of {theirs!r}")
    return f"PaddleOCR: {same} of {len(lines)} lines read the same"


def main() -> None:
    checks = {"detr": objects, "ocr-recogniser": text}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(checks))
    parser.add_argument("--folder", type=Path, default="models", help="where models are kept")
    arguments = parser.parse_args()
    for name in arguments.models or checks:
        MODELS[name].prepare(arguments.folder / name)
        with tempfile.TemporaryDirectory() as scratch:
            print(checks[name](arguments.folder / name, Path(scratch)))


if __name__ == "__main__":
    main()
