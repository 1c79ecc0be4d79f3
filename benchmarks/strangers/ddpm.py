"""A DDPM for CIFAR-10. It is built on noisy photographs, and checked by drawing from pure noise."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import trained

from strangers.stranger import ONNX_FILE, Answers, Arrays, Run, Samples, Stranger, from_hub, only

_STEPS = range(900, -1, -100)


def _source(folder: Path) -> Any:
    from diffusers import UNet2DModel

    return UNet2DModel.from_pretrained(folder)


def _export(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as weights:
        DDPM.fetch(Path(weights))
        trained.export_ddpm(_source(Path(weights)), folder / ONNX_FILE)


def _samples(_: Path) -> Samples:
    noise = np.random.default_rng(1).standard_normal((4, 3, 32, 32), np.float32)
    return [{name: a[:16] for name, a in trained.noisy_photos().items()}], [{"sample": noise}]


def _draw(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
    """Return the pictures, from -1 to 1, that ten steps of DDIM make of the noise."""
    sample = inputs["sample"]
    signals = itertools.pairwise([*(float(trained.DDPM_SIGNAL[step]) for step in _STEPS), 1.0])
    for step, (now, then) in zip(_STEPS, signals, strict=True):
        noise = only(run({"sample": sample, "timestep": np.full(len(sample), step, np.int64)}))
        clean = ((sample - (1 - now) ** 0.5 * noise) / now**0.5).clip(-1, 1)
        sample = then**0.5 * clean + (1 - then) ** 0.5 * noise
    return sample


def lowest_psnr(expected: Answers, found: Answers) -> float:
    """Return the worst picture's PSNR in decibels."""
    squares = (np.concatenate(expected) - np.concatenate(found)) ** 2
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(4 / squares.mean((1, 2, 3)).max()))


DDPM = Stranger(
    fetch=from_hub("google/ddpm-cifar10-32", "267b167dc01f0e4e61923ea244e8b988f84deb80"),
    source=_source,
    shapes={"sample": "1:4:8,3,32,32", "timestep": "1:4:8"},
    samples=_samples,
    answer=_draw,
    agreement=lowest_psnr,
    wording="PSNR {:.1f} dB on the worst picture",
    precisions=("fp16", "fp32"),
)
# For a machine without diffusers.
DDPM_AS_ONNX = replace(DDPM, fetch=_export, source=lambda folder: folder / ONNX_FILE, listed=False)
