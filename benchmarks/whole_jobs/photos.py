"""JPEGs to classes with a trained ResNet-50, and single pictures from many threads."""

import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import trained
from PIL import Image

import trtsmith
from whole_jobs import Row, best

MODEL, COUNT, DISTINCT = "timm/resnet50.a1_in1k", 8000, 200
CALLS, THREADS, SETTLING_SECONDS = 3200, 32, 8
SIZES = "fewer photos", "photos"


def prepare(folder: Path) -> None:
    (folder / "photos").mkdir(exist_ok=True)
    for index, pixels in enumerate(trained.pixels(DISTINCT, 375, 500)):
        file = folder / f"photos/{index:04}.jpg"
        Image.fromarray(pixels.transpose(1, 2, 0)).save(file, quality=90)
        for copy in range(index + DISTINCT, COUNT, DISTINCT):
            file.with_name(f"{copy:04}.jpg").write_bytes(file.read_bytes())
    (folder / SIZES[0]).mkdir(exist_ok=True)
    for file in sorted((folder / "photos").iterdir())[: COUNT // 10]:
        shutil.copy(file, folder / SIZES[0])
    trtsmith.build(f"hf://{MODEL}", folder / "photos.engine", data=folder / "photos")


def _with_a_data_loader(photos: Path) -> tuple[float, list[str]]:
    import timm
    import torch

    torch.backends.cudnn.benchmark = True
    model = timm.create_model(f"hf-hub:{MODEL}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model = model.to("cuda", torch.float16, memory_format=torch.channels_last)
    loader = torch.utils.data.DataLoader(
        timm.data.ImageDataset(str(photos), transform=transform),
        64,
        num_workers=len(os.sched_getaffinity(0)),
        pin_memory=True,
        persistent_workers=True,
        multiprocessing_context="fork",
    )

    @torch.inference_mode()
    def script() -> list[int]:
        batches = (
            x.cuda(non_blocking=True).to(torch.float16, memory_format=torch.channels_last)
            for x, _ in loader
        )
        return torch.cat([model(x).argmax(1) for x in batches]).tolist()

    seconds, labels = best(script)
    return seconds, list(map(timm.data.ImageNetInfo().index_to_description, labels))


def _threads(engine: Any) -> Row:
    pictures = np.random.default_rng(0).standard_normal((THREADS, 1, 3, 224, 224), np.float32)

    def caller(picture: np.ndarray) -> np.ndarray:
        return np.stack([next(iter(engine(picture).values())) for _ in range(CALLS // THREADS)])

    def settle() -> None:
        """Each new batch size is compiled beside the calls."""
        end = time.monotonic() + SETTLING_SECONDS
        while time.monotonic() < end:
            list(pool.map(caller, pictures))

    with ThreadPoolExecutor(THREADS) as pool:
        theirs, alone = best(lambda: np.stack(list(map(caller, pictures))))
        settle()
        ours, merged = best(lambda: np.stack(list(pool.map(caller, pictures))))
    error = (np.linalg.norm(merged - alone, axis=-1) / np.linalg.norm(alone, axis=-1)).max()
    job = f"{CALLS:,} single pictures from {THREADS} threads"
    return Row(job, "one thread", ours, theirs, 3, f"error up to {error:.1e}", error < 0.01)


def rows(folder: Path) -> Iterator[Row]:
    theirs, labels = _with_a_data_loader(photos := folder / "photos")
    with trtsmith.load(folder / "photos.engine") as engine:

        def row(decoder: str, floor: float) -> Row:
            ours, found = best(
                lambda: [a["label"] for a in trtsmith.stream(engine, photos, decoder=decoder)]
            )
            same = np.mean(np.array(found) == labels)
            job, peer = (
                f"{COUNT:,} JPEGs to classes, `--decoder {decoder}`",
                "DataLoader on all cores, FP16",
            )
            return Row(job, peer, ours, theirs, floor, f"{same:.1%} of labels", same >= 0.98)

        yield row("cpu", 1)
        yield row("gpu", 2)
        yield _threads(engine)
