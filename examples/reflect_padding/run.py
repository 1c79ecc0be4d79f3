"""An image-to-image network with reflect padding, right at every height and width."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import trtsmith


def network() -> nn.Module:
    def stage(source: int, target: int, kernel: int) -> list[nn.Module]:
        return [nn.ReflectionPad2d(kernel // 2), nn.Conv2d(source, target, kernel)]

    torch.manual_seed(0)
    middle = [*stage(32, 32, 3), nn.InstanceNorm2d(32), nn.ReLU()]
    return nn.Sequential(*stage(3, 32, 7), nn.ReLU(), *middle, *stage(32, 3, 7), nn.Tanh()).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/reflect_padding"))
    parser.add_argument("--small", action="store_true", help="up to 64 pixels, not 512")
    options = parser.parse_args()
    out, most = options.out, 64 if options.small else 512
    (photos := out / "drawn").mkdir(parents=True, exist_ok=True)
    for size in [(most // 2, most // 2), (most, 17), (9, most - 1), (most // 3, most // 2 + 1)]:
        blocks = np.random.default_rng(size).integers(0, 256, (6, 6, 3), np.uint8)
        Image.fromarray(blocks).resize(size).save(photos / "{}x{}.png".format(*size))

    sides = f"4:{most // 2}:{most}"  # The least must be above the widest padding.
    result = trtsmith.build(
        network(),
        out / "filter.engine",
        shapes={"input": f"1:2:4,3,{sides},{sides}"},
        data=photos,  # Each is also checked at its own size.
        report=out / "report.html",
    )
    print(f"On {result.verification.ran_on}:")
    for case in result.verification.cases:
        print(f"  {case.shapes['input']!s:20} error {case.outputs[0].error:.1e}")
    if result.verification.engine_executed:
        print(list(trtsmith.run(result.path, photos, out / "filtered.npz").arrays))
    print(f"See {out / 'report.html'}")


if __name__ == "__main__":
    main()
