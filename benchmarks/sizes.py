"""Where the bytes go: three plain engines of YOLO11n, and the diffusion UNet's three precisions.

It needs no GPU. Usage: python benchmarks/sizes.py [yolo11n|diffusion]
"""

import collections
import shutil
import sys
import tempfile
from pathlib import Path

from workloads import WORKLOADS

import trtsmith
from trtsmith.compile.builder import Builder
from trtsmith.core.shapes import parse_axes
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.graph.io import read_model, write_model
from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.typing import in_precision

PLAIN = {
    "one range": ["1:8:32"],
    "fixed at 32": ["32"],
    "with 3 exact profiles": ["1:8:32", "1", "8", "32"],
}


def yolo11n(source: Path) -> dict:
    """None of our rewrites is applied, and the engines have no manifest."""
    sizes, graph, engine = {}, source.with_name("fp16.onnx"), source.with_suffix(".engine")
    for title, batches in PLAIN.items():
        shapes = [{"images": f"{batch},3,640,640"} for batch in batches]
        profiles = [{"images": parse_axes(each["images"])} for each in shapes]
        write_model(half := in_precision("fp16", tidy(read_model(source), profiles)), graph)
        with Builder(BuilderSettings(tensorrt="rtx"), None) as builder:
            shutil.copy(builder.build(half, profiles).path, engine)
        sizes[title] = trtsmith.inspect(engine, source=graph, shapes=shapes, experiments=True).size
    return sizes


def diffusion(source: Path) -> dict:
    """Its weights are random, so INT8 is calibrated on noise and serves for size alone."""
    options = {"fp32": {}, "fp16": {}, "int8": {"calibrate_on_noise": True, "tolerance": 0.5}}
    engine = source.with_suffix(".engine")
    return {p: trtsmith.build(source, engine, precision=p, **o).size for p, o in options.items()}


def show(sizes: dict) -> None:
    rows = collections.defaultdict(collections.Counter)
    for title, size in sizes.items():
        rows["file"][title] = size.total_bytes
        for part in size.parts:
            rows[part.cause.rstrip("0123456789 ").replace("of profile", "of exact profiles")][
                title
            ] += part.bytes
        for remedy in (each for each in size.remedies if each.action.startswith("Pad")):
            rows[f"saved by padding the channels ({remedy.basis})"][title] = remedy.saves_bytes
    print(f"| MB | {' | '.join(sizes)} |\n|---" + "|--:" * len(sizes) + "|")
    for cause, row in rows.items():
        print(f"| {cause} | {' | '.join(f'{row[title] / 1e6:.2f}' for title in sizes)} |")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["yolo11n", "diffusion"]:
        with tempfile.TemporaryDirectory() as folder:
            WORKLOADS[name].export(path := Path(folder, "model.onnx"))
            show({"yolo11n": yolo11n, "diffusion": diffusion}[name](path))
