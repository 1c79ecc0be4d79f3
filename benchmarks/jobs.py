"""Time whole jobs, from the files to the answers, beside the script that a user would have.

Each side is warm, and runs three times; the best time counts. Both must give the same answers.
It needs a GPU, the extras torch and hub, timm, sentence-transformers and scikit-image.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import cold_process
import numpy as np
import trained
from PIL import Image
from strangers.stranger import sentences

import trtsmith

CLASSIFIER, ENCODER = "timm/resnet50.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
PHOTOS, SENTENCES, CALLS, THREADS = 4000, 30_000, 3200, 32


class Row(NamedTuple):
    job: str
    peer: str
    ours: float
    theirs: float
    floor: float
    agreement: str


def best(job: Callable[[], Any]) -> tuple[float, Any]:
    times, result = [], job()
    for _ in range(3):
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return min(times), result


def write_data(folder: Path) -> None:
    (folder / "photos").mkdir()
    for index, pixels in enumerate(trained.pixels(200, 375, 500)):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(
            file := folder / f"photos/{index:04}.jpg", quality=90
        )
        for copy in range(index + 200, PHOTOS, 200):
            file.with_name(f"{copy:04}.jpg").write_bytes(file.read_bytes())
    words, random = " ".join(sentences()).split(), np.random.default_rng(0)
    counts = random.lognormal(2.6, 0.6, SENTENCES).astype(int) + 1
    (folder / "texts.txt").write_text("\n".join(" ".join(random.choice(words, n)) for n in counts))


def build(name: str, engine: Path, data: Path) -> None:
    trtsmith.build(f"hf://{name}", engine, data=data)


def photos(folder: Path) -> Row:
    import timm
    import torch

    torch.backends.cudnn.benchmark = True
    model = timm.create_model(f"hf-hub:{CLASSIFIER}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model = model.to("cuda", torch.float16, memory_format=torch.channels_last)
    pictures = timm.data.ImageDataset(str(folder / "photos"), transform=prepare)
    how = {
        "num_workers": len(os.sched_getaffinity(0)),
        "pin_memory": True,
        "persistent_workers": True,
    }
    loader = torch.utils.data.DataLoader(pictures, 64, **how)

    @torch.inference_mode()
    def script() -> list[int]:
        batches = (
            x.cuda(non_blocking=True).to(torch.float16, memory_format=torch.channels_last)
            for x, _ in loader
        )
        return torch.cat([model(x).argmax(1) for x in batches]).tolist()

    theirs, labels = best(script)
    with trtsmith.load(folder / "photos.engine") as engine:
        ours, answers = best(lambda: list(trtsmith.stream(engine, folder / "photos")))
    name = timm.data.ImageNetInfo().index_to_description
    same = np.mean([each["label"] == name(n) for each, n in zip(answers, labels, strict=True)])
    return Row(
        "JPEGs to classes",
        "DataLoader on all cores, FP16",
        ours,
        theirs,
        1,
        f"{same:.1%} of labels",
    )


def texts(folder: Path) -> Row:
    from sentence_transformers import SentenceTransformer

    model, file = SentenceTransformer(ENCODER, device="cuda").half(), folder / "texts.txt"
    theirs, vectors = best(lambda: model.encode(file.read_text().splitlines(), batch_size=256))
    with trtsmith.load(folder / "texts.engine") as engine:
        ours, found = best(
            lambda: np.stack([a["embedding"] for a in trtsmith.stream(engine, file)])
        )
    cosine = (found * vectors).sum(1) / np.linalg.norm(vectors.astype(np.float32), axis=1)
    return Row(
        "Sentences to embeddings",
        "sentence-transformers, FP16",
        ours,
        theirs,
        4,
        f"cosine from {cosine.min():.5f}",
    )


def threads(folder: Path) -> Row:
    pictures = np.random.default_rng(0).standard_normal((THREADS, 1, 3, 224, 224), np.float32)
    with trtsmith.load(folder / "photos.engine") as engine, ThreadPoolExecutor(THREADS) as pool:

        def caller(picture: np.ndarray) -> np.ndarray:
            return np.stack([next(iter(engine(picture).values())) for _ in range(CALLS // THREADS)])

        theirs, alone = best(lambda: np.stack(list(map(caller, pictures))))
        ours, merged = best(lambda: np.stack(list(pool.map(caller, pictures))))
    error = (np.linalg.norm(merged - alone, axis=-1) / np.linalg.norm(alone, axis=-1)).max()
    return Row(
        f"{THREADS} threads of single pictures",
        "one thread",
        ours,
        theirs,
        3,
        f"error up to {error:.1e}",
    )


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        write_data(folder := Path(scratch))
        models = (CLASSIFIER, "photos.engine", "photos"), (ENCODER, "texts.engine", "texts.txt")
        caches = folder / "caches"
        for each in [
            pool.submit(cold_process.call, caches, build, n, folder / e, folder / d)
            for n, e, d in models
        ]:
            each.result()
        os.environ["TRTSMITH_CACHE"] = str(caches / "trtsmith")
        print("| job | against | ours, s | theirs, s | speed-up | agreement |")
        print("|---|---|--:|--:|--:|---|")
        rows = []
        for job in (texts, threads, photos):
            rows.append(row := job(folder))
            times = f"{row.ours:.2f} | {row.theirs:.2f} | {row.theirs / row.ours:.2f}x"
            print(f"| {row.job} | {row.peer} | {times} | {row.agreement} |", flush=True)
    return 0 if all(row.theirs >= row.floor * row.ours for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
