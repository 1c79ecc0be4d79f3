"""One FP16 engine of an Ultralytics detector for batches of 1 to 32, each really run."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from ultralytics import YOLO

import trtsmith


def untrained() -> YOLO:
    """With its default weights the signal dies out, and any result would pass for right."""
    torch.manual_seed(0)
    detector = YOLO("yolo11n.yaml")
    for layer in detector.model.modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.weight.requires_grad:
            torch.nn.init.normal_(layer.weight, std=1.4 / math.sqrt(layer.weight[0].numel()))
    return detector


def draw_pictures(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(8):
        blocks = np.random.default_rng(seed).integers(0, 256, (9 + seed, 16, 3), np.uint8)
        Image.fromarray(blocks).resize((640, 360 + 40 * seed)).save(folder / f"{seed}.jpg")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="your own .pt; by default YOLO11n with random weights")
    parser.add_argument("--photos", type=Path, help="a folder of them; by default, drawn ones")
    parser.add_argument("--out", type=Path, default=Path("out/detector"))
    parser.add_argument("--small", action="store_true", help="64 pixels, and batches up to 4")
    options = parser.parse_args()
    side, batches = (64, [1, 2, 4]) if options.small else (640, [1, 2, 4, 8, 16, 32])
    photos, engine = (
        options.photos or draw_pictures(options.out / "drawn"),
        options.out / "yolo.engine",
    )

    result = trtsmith.build(
        YOLO(options.model) if options.model else untrained(),
        engine,
        shapes={"images": f"1:{min(8, batches[-1])}:{batches[-1]},3,{side},{side}"},
        batches=batches,
        data=photos,
        fit="letterbox",
        report=options.out / "report.html",
    )
    check = result.verification
    print(f"Error {check.error:.1e} at batches {check.batch_sizes}, on {check.ran_on}")
    if check.engine_executed:
        for row in trtsmith.bench(engine, batches=batches, seconds=0.3).rows:
            print(f"Batch {row.batch:2}: {row.device.median_ms:.2f} ms on the GPU")
        trtsmith.run(engine, photos, options.out / "predictions.npz")  # Letterboxed as before.
    print(f"See {options.out / 'report.html'}")


if __name__ == "__main__":
    main()
