"""Short sentences to embeddings, with a trained MiniLM."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from strangers.stranger import sentences

import trtsmith
from whole_jobs import Row, best

MODEL, COUNT = "sentence-transformers/all-MiniLM-L6-v2", 30_000
SIZES = "texts.txt", "more texts.txt"


def prepare(folder: Path) -> None:
    words, random = np.array(" ".join(sentences()).split()), np.random.default_rng(0)
    counts = random.lognormal(2.6, 0.6, COUNT).astype(int) + 1
    lines = "".join(" ".join(random.choice(words, n)) + "\n" for n in counts)
    for name, times in zip(SIZES, (1, 10), strict=True):
        (folder / name).write_text(lines * times)
    trtsmith.build(f"hf://{MODEL}", folder / "texts.engine", data=folder / "texts.txt")


def rows(folder: Path) -> Iterator[Row]:
    from sentence_transformers import SentenceTransformer

    model, file = SentenceTransformer(MODEL, device="cuda").half(), folder / "texts.txt"
    theirs, vectors = best(lambda: model.encode(file.read_text().splitlines(), batch_size=256))
    with trtsmith.load(folder / "texts.engine") as engine:
        ours, found = best(
            lambda: np.array([a["embedding"] for a in trtsmith.stream(engine, file)])
        )
    least = ((found * vectors).sum(1) / np.linalg.norm(vectors.astype(np.float32), axis=1)).min()
    job, peer = f"{COUNT:,} sentences to embeddings", "sentence-transformers, FP16, batch 256"
    yield Row(job, peer, ours, theirs, 4, f"cosine from {least:.5f}", least > 0.999)
