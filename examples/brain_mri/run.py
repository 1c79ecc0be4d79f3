"""A brain MRI segmenter in Paddle, beside ONNX Runtime and TensorRT in speed and accuracy."""

import argparse
from pathlib import Path

import nibabel
import numpy as np
import paddle
from network import ResidualUNet
from PIL import Image
from synthetic import write_cases

import trtsmith

PREPARED = {
    "modalities": "flair,t1,t1ce,t2",
    "clip": (1, 99),
    "standardise": True,
    "background": -9,
}
SHAPE = (None, 4, None, None)


def train(network: paddle.nn.Layer, folder: Path, steps: int, crop: int) -> None:
    """Just enough to draw masks that are worth comparing. It is no clinical model."""
    slices = np.concatenate(list(trtsmith.read_data(folder, SHAPE, **PREPARED)))
    marks = np.concatenate(
        [nibabel.load(f).get_fdata() for f in sorted(folder.rglob("*_seg.*"))], 2
    )
    labels, random = (marks // 2).transpose(2, 0, 1).astype(np.int64), np.random.default_rng(0)
    optimiser = paddle.optimizer.Adam(2e-3, parameters=network.parameters())
    for _ in range(steps):
        rows, (top, left) = (
            random.integers(len(slices), size=4),
            random.integers(0, slices.shape[2] - crop + 1, 2),
        )
        x, y = (
            paddle.to_tensor(a[rows][..., top : top + crop, left : left + crop])
            for a in (slices, labels)
        )
        paddle.nn.functional.cross_entropy(network(x).transpose([0, 2, 3, 1]), y).backward()
        optimiser.step()
        optimiser.clear_grad()
    network.eval()


def draw_masks(network: paddle.nn.Layer, files: list[Path], data: Path, path: Path) -> None:
    """The first case's middle slice, and then each model's mask of it."""
    volume = next(trtsmith.read_data(data, SHAPE, **PREPARED))
    x = volume[len(volume) // 2][None]
    scores = [network(paddle.to_tensor(x)).numpy()]
    for file in files:
        with trtsmith.load(file) as model:
            scores.append(model(x)["output"])
    panels = [np.clip(x[0, 0] * 40 + 100, 0, 255), *(each[0].argmax(0) * 127 for each in scores)]
    Image.fromarray(np.hstack(panels).astype(np.uint8)).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brats", type=Path, help="a BraTS folder to compare on, as it is")
    parser.add_argument("--out", type=Path, default=Path("out/brain_mri"))
    parser.add_argument("--small", action="store_true", help="a narrow network on 48 pixels")
    options = parser.parse_args()
    out, (side, widths) = (
        options.out,
        (48, [8, 16]) if options.small else (240, [32, 64, 128, 256, 512]),
    )
    paddle.seed(0)
    network, synthetic = ResidualUNet(widths), write_cases(out / "synthetic", 2, side, slices=8)
    train(network, synthetic, steps=60, crop=min(side, 64))

    data = options.brats or synthetic
    side = next(trtsmith.read_data(data, SHAPE, **PREPARED)).shape[2:]
    given = {"shapes": {"slices": ("1:4:8", 4, *side)}, "data": data, **PREPARED}
    judged = {"metrics": {"output": "dice"}, **given}
    results = [trtsmith.export(network, out / "unet.onnx", **judged)]
    built = trtsmith.build(network, out / "unet.engine", report=out / "report.html", **judged)
    if built.verification.engine_executed:
        results.append(built)
    files = [result.path for result in results]
    rows = trtsmith.bench(network, *files, batches=[4], seconds=0.5, **given).rows

    print(f"\nOn {'BraTS' if options.brats else 'SYNTHETIC'} volumes, at batch 4, against Paddle:")
    print(f"{'ms':>9} {'error':>8} {'Dice':>7}  ran on")
    dice = [1.0, *(result.verification.by_output()[0].agreement for result in results)]
    for row, overlap in zip(rows, dice, strict=True):
        figures = f"{row.host.median_ms:9.2f} {row.error:8.1e} {overlap:7.4f}"
        print(f"{figures}  {row.ran_on} ({row.precision})")
    if built not in results:
        print("The engine was built, but this machine has no GPU to run it on.")
    draw_masks(network, files, data, out / "masks.png")
    trtsmith.run(files[-1], data, out / "scores.nii.gz", independent=True, **PREPARED)
    print(f"See {out / 'masks.png'} (the slice, then the table's order), and {out / 'report.html'}")


if __name__ == "__main__":
    main()
