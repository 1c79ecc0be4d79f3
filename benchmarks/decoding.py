"""A language model's greedy loop over an engine's key-value cache, beside transformers' `generate`.

With no GPU, the loop runs the graph that TensorRT was given, on ONNX Runtime.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trtsmith

PROMPTS = ["The capital of France is", "Once upon a time, in a small village, there"]
SENTENCES = Path(__file__).parents[1] / "examples/sentences.txt"
STEPS = 16


def greedy(runner, call: dict[str, np.ndarray]) -> np.ndarray:
    written = []
    for _ in range(STEPS):
        outputs = runner(call)
        written.append(outputs.pop("logits")[:, -1:].argmax(-1))
        call = {name.replace("present", "past_key_values"): a for name, a in outputs.items()}
        call["input_ids"] = written[-1]
    return np.hstack(written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--precision", default="fp16")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    data = tokenizer(SENTENCES.read_text().splitlines()[:4], padding=True, return_tensors="np")
    prompts = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    expected = model.generate(**prompts, max_new_tokens=STEPS, do_sample=False, eos_token_id=None)
    with tempfile.TemporaryDirectory() as folder:
        result = trtsmith.build(
            model, Path(folder, "m.engine"), shapes={"input_ids": "1:2:2,1:8:24"}, past_tokens=48,
            data=dict(data), precision=options.precision, exact_budget=0,
            save_onnx=(graph := Path(folder, "m.onnx")),
        )  # fmt: skip
        with trtsmith.load(result.path if result.verification.engine_executed else graph) as runner:
            found = greedy(runner, {name: tensor.numpy() for name, tensor in prompts.items()})
    same = (found == expected[:, -STEPS:].numpy()).sum()
    print(f"{options.model} in {result.precision}, on {runner.device}")
    print(f"Error {result.verification.error:.1e}; {same} of {found.size} tokens as in generate")
    print(*map(repr, tokenizer.batch_decode(found)), sep="\n")


if __name__ == "__main__":
    main()
