"""Counts the items for which a bundle writes what its source's `generate` writes.

    python benchmarks/generating.py openai/whisper-tiny whisper.bundle other_clips
    python benchmarks/generating.py google-t5/t5-small t5.bundle other_lines.txt

Give other samples than the build's. A recording of more than one window is compared by segments.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

import trtsmith
from trtsmith.tasks.data import audio


def of_text(model: Any, name: str, lines: list[str], most: int) -> list[Any]:
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(name), []
    for line in lines:
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": line}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        else:
            ids = tokenizer(line)["input_ids"]
        mask = torch.ones(1, len(ids), dtype=torch.long)
        tokens = model.generate(torch.tensor([ids]), attention_mask=mask, **greedy(most))[0]
        added = tokens if model.config.is_encoder_decoder else tokens[len(ids) :]
        found.append(tokenizer.decode(added, skip_special_tokens=True))
    return found


def of_pictures(model: Any, name: str, files: list[Path], most: int) -> list[Any]:
    pictures = [Image.open(file).convert("RGB") for file in files]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")
    tokens = model.generate(**inputs, **greedy(most))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)


def of_speech(model: Any, name: str, files: list[Path], most: int) -> list[Any]:
    processor, found = transformers.AutoProcessor.from_pretrained(name), list[Any]()
    extractor = processor.feature_extractor
    for sound in (audio.decode(file, extractor.sampling_rate) for file in files):
        is_long = len(sound) > extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = extractor(
            sound, sampling_rate=extractor.sampling_rate, return_tensors="pt", **whole
        )
        how = {"return_timestamps": is_long, "return_segments": True, **greedy(most)}
        segments = [
            {
                "start": round(float(each["start"]), 2),
                "end": round(float(each["end"]), 2),
                "text": processor.decode(each["tokens"], skip_special_tokens=True),
            }
            for each in model.generate(**inputs, **how)["segments"][0]
        ]
        found.append(segments if is_long else "".join(each["text"] for each in segments))
    return found


def greedy(most: int) -> dict[str, Any]:
    return {"max_new_tokens": most, "num_beams": 1, "do_sample": False, "use_cache": True}


def generated(name: str, reads: str, items: list[Any], most: int) -> list[Any]:
    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model = kind.from_pretrained(name, dtype=torch.float32)
    written = {"text": of_text, "audio": of_speech, "images": of_pictures}[reads]
    return written(model, name, items, most)


def compare(bundle: Any, items: list[Any], theirs: list[Any]) -> str:
    """Print each item's texts, and return how many are the same."""
    ours = [each.get("segments", each["text"]) for each in bundle.predict(items)]
    for a, b in zip(ours, theirs, strict=True):
        print(f"same: {a!r}" if a == b else f"OTHER: {a!r}, and in generate {b!r}")
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    return f"{same} of {len(items)} are the same, in {bundle.precision} on {bundle.device}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "bundle", "data"):
        parser.add_argument(name)
    given = parser.parse_args()
    data = Path(given.data)
    items = sorted(data.iterdir()) if data.is_dir() else data.read_text().splitlines()
    with trtsmith.load(given.bundle) as bundle:
        own = bundle._generation
        print(compare(bundle, items, generated(given.model, own.reads, items, own.max_tokens)))


if __name__ == "__main__":
    main()
