"""Synthetic volumes, laid out like BraTS. They are ellipsoids with noise, and show no person."""

from pathlib import Path

import nibabel
import numpy as np

# The brightness of the brain, the oedema and the core.
CONTRASTS = {
    "flair": (300, 620, 450),
    "t1": (400, 340, 250),
    "t1ce": (400, 380, 800),
    "t2": (350, 600, 700),
}


def write_cases(folder: Path, count: int, side: int, slices: int) -> Path:
    grid = np.stack(
        np.meshgrid(*(np.linspace(-1, 1, n) for n in (side, side, slices)), indexing="ij"), -1
    )
    brain = np.linalg.norm(grid / [0.7, 0.85, 1.6], axis=-1) < 1
    for number in range(count):
        random, name = np.random.default_rng(number), f"synthetic_{number}"
        reach = np.linalg.norm((grid - random.uniform(-0.2, 0.2, 3)) / [0.3, 0.36, 1.3], axis=-1)
        tissue = ((reach < 1).astype(int) + (reach < 0.6)) * brain
        volumes = {
            modality: (np.take(levels, tissue) + random.normal(0, 30, tissue.shape)) * brain
            for modality, levels in CONTRASTS.items()
        }
        (folder / name).mkdir(parents=True, exist_ok=True)
        for ending, voxels in (volumes | {"seg": np.take([0, 2, 4], tissue)}).items():
            image = nibabel.Nifti1Image(voxels.astype(np.int16), np.eye(4))
            image.header["descrip"] = b"synthetic"
            image.to_filename(folder / name / f"{name}_{ending}.nii.gz")
    return folder
