"""Build a sentence encoder for batches of 1 to 32 and lengths of 4 to 128, on real sentences.

Usage: python examples/minilm.py [FOLDER]
"""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
SENTENCES = Path(__file__).with_name("sentences.txt")


def download(file: str) -> str:
    return hf_hub_download(REPOSITORY, file, revision=REVISION)


def padded_sentences() -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    rows = [tokenizer.encode(line) for line in SENTENCES.read_text().splitlines()]
    rows = [row.ids[: sum(row.attention_mask)] for row in rows]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def main(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "sentences.npz", **padded_sentences())
    command = [
        *("trtsmith", "build", download("onnx/model.onnx")),
        *("-o", str(folder / "minilm.engine")),
        *("--shape", "input_ids=1:8:32,4:32:128"),
        *("--data", str(folder / "sentences.npz")),
    ]
    print("$", shlex.join(command), flush=True)
    return subprocess.call([sys.executable, "-m", *command])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else "out")))
