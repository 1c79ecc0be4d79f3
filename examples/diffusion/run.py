"""A diffusion UNet in three precisions, and pictures sampled through PyTorch and through each."""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from PIL import Image

import trtsmith

TRAINED = "google/ddpm-cifar10-32"
REVISION = "267b167dc01f0e4e61923ea244e8b988f84deb80"
PICTURES = 4


def tiny() -> UNet2DModel:
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(32, block_out_channels=[32], layers_per_block=1, **blocks).eval()


@torch.no_grad()
def sample(unet, steps: int, seed: int, calls: list | None = None) -> np.ndarray:
    """`unet` is the PyTorch module, or an engine in its place. Its inputs are added to `calls`."""
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(steps)
    x = torch.randn(PICTURES, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    for step in scheduler.timesteps:
        timestep = step.repeat(PICTURES)
        if calls is not None:
            calls.append({"sample": x.numpy(), "timestep": timestep.numpy()})
        x = scheduler.step(unet(x, timestep).sample, step, x).prev_sample
    return np.hstack(list((x.clamp(-1, 1) * 127.5 + 127.5).permute(0, 2, 3, 1).round().numpy()))


def build(unet, precision: str, calls: list, out: Path):
    """Build one engine. Where this TensorRT lacks INT8 convolutions, that is said aloud."""
    engine, report = out / f"{precision}.engine", out / "fp16.html" if precision == "fp16" else None
    options = {"precision": precision, "batch": PICTURES, "data": calls, "report": report}
    try:
        return trtsmith.build(unet, engine, **options)
    except trtsmith.UnavailableError as refusal:
        if precision != "int8":
            raise
        print(f"\n{refusal}\nSo int8-weights takes its place.")
        return build(unet, "int8-weights", calls, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default=TRAINED, help="a diffusers UNet2DModel, by name or folder"
    )
    parser.add_argument("--out", type=Path, default=Path("out/diffusion"))
    parser.add_argument("--small", action="store_true", help="a tiny UNet with random weights")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.small:
        unet, steps = tiny(), 4
    else:
        revision = REVISION if options.model == TRAINED else None
        unet, steps = UNet2DModel.from_pretrained(options.model, revision=revision), 50
    sample(unet, min(steps, 10), seed=1, calls=(calls := []))  # Real inputs, from every stage.
    rows = [sample(unet, steps, seed=0)]

    for precision in ("fp32", "fp16", "int8"):
        result = build(unet, precision, calls, options.out)
        megabytes, error = result.size_bytes / 1e6, result.verification.error
        print(f"\n{result.precision}: {megabytes:.1f} MB, error {error:.1e}")
        for part in result.size.parts:
            print(f"  {part.bytes / 1e6:6.1f} MB  {part.cause} ({part.basis})")
        if result.verification.engine_executed:
            with trtsmith.load(result.path) as engine:
                rows.append(sample(engine.as_module(), steps, seed=0))
            print(f"  Its pictures differ by {np.abs(rows[-1] - rows[0]).mean():.2f} of 255")
        else:
            print("  No pictures: this machine has no GPU for the engine")

    sheet = Image.fromarray(np.vstack(rows).astype(np.uint8))
    sheet.resize((sheet.width * 4, sheet.height * 4), Image.Resampling.NEAREST).save(
        options.out / "pictures.png"
    )
    print(f"\nIn {options.out}, see pictures.png (PyTorch's row first) and fp16.html")


if __name__ == "__main__":
    main()
