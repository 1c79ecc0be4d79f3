"""Build models of the Hugging Face hub by name, with no option but --data, and print a table.

Each model then answers other samples through `trtsmith.stream`, from the files themselves, and is
compared with its library's own pipeline. What answers is the engine where there is a GPU, and else
the graph that TensorRT was given. The exit status is 1 if any model fails or disagrees.

It needs the extras torch, hub and video, and diffusers, timm, sentence-transformers, scikit-image,
scikit-learn and espeak-ng.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import trained
from PIL import Image
from strangers import ddpm, detr, speech
from strangers.stranger import sentences

import trtsmith
from trtsmith.runtime.cuda import find_gpu

_QUESTIONS = "What happened?", "When?", "Where?", "Who or what is it about?"
_ANSWER = "In the end, the telescope was repaired by a retired watchmaker."
_NAMED = (
    "Marie Curie left Warsaw for the University of Paris.",
    "The Red Cross has its seat in Geneva, in Switzerland.",
    "Srinivasa Ramanujan sailed from Madras to Trinity College.",
    "UNESCO lists Machu Picchu, which lies in Peru.",
    "Siemens built a telegraph line from London to Calcutta.",
    "Wangari Maathai founded the Green Belt Movement in Kenya.",
)
_PICTURE_SIZES = (480, 640), (375, 500), (427, 640), (500, 333)
_WINDOWS = {"truncation": "only_second", "stride": 128, "return_overflowing_tokens": True}
_SCORE_SLACK, _LEAST_COSINE, _LEAST_PSNR = 0.02, 0.999, 40


class Agreement(NamedTuple):
    words: str
    holds: bool


class Trial(NamedTuple):
    """A built model, the name that it came from, and samples that its build has not seen."""

    model: Path
    repository: str
    revision: str
    others: Path

    def answers(self) -> list[dict[str, Any]]:
        return list(trtsmith.stream(self.model, self.others))

    def pipeline(self, task: str) -> Any:
        import transformers

        return transformers.pipeline(task, self.repository, revision=self.revision, device="cpu")

    def lines(self) -> list[str]:
        return self.others.read_text().splitlines()

    def pictures(self) -> list[Image.Image]:
        return [Image.open(file) for file in sorted(self.others.iterdir())]

    def sounds(self) -> list[np.ndarray]:
        return [_read_wave(file) for file in sorted(self.others.iterdir())]


# Each of these writes one half of the samples, 0 or 1, and returns their path.


def texts(stem: Path, half: int) -> Path:
    (file := stem.with_suffix(".txt")).write_text("\n".join(sentences()[half::2]))
    return file


def _stories(half: int) -> list[str]:
    """Eight texts, from one sentence to about 1,500 tokens."""
    lines, random = [*sentences()[half::2], *_NAMED[half::2]], np.random.default_rng(half)
    return [" ".join(random.choice(lines, count)) for count in (1, 3, 10, 30, 50, 70, 90, 120)]


def stories(stem: Path, half: int) -> Path:
    (file := stem.with_suffix(".txt")).write_text("\n".join(_stories(half)))
    return file


def questions(stem: Path, half: int) -> Path:
    """Each long text ends in the answer, and each short one has several that might be."""
    lines = sentences()[half::2]
    pairs = [(_QUESTIONS[n % 4], " ".join(lines[n : n + 3])) for n in range(len(lines))]
    pairs += [("Who repaired the telescope?", f"{each} {_ANSWER}") for each in _stories(half)]
    rows = (json.dumps({"question": question, "context": context}) for question, context in pairs)
    (file := stem.with_suffix(".jsonl")).write_text("\n".join(rows))
    return file


def photos(folder: Path, half: int, each: int = 4) -> Path:
    folder.mkdir()
    for number, size in enumerate(_PICTURE_SIZES):
        crops = trained.pixels(2 * each * len(_PICTURE_SIZES), *size)
        for index, crop in enumerate(crops[(2 * number + half) * each :][:each]):
            Image.fromarray(crop.transpose(1, 2, 0)).save(folder / f"{number}{index}.png")
    return folder


def few_photos(folder: Path, half: int) -> Path:
    return photos(folder, half, 1)


def sounds(folder: Path, half: int) -> Path:
    folder.mkdir()
    for index, line in enumerate(sentences()[half:16:2]):
        with wave.open(str(folder / f"{index}.wav"), "wb") as file:
            file.setparams((1, 2, speech.RATE, 0, "NONE", ""))
            file.writeframes((np.pad(speech.spoken(line), 4000) * 30000).astype("<i2").tobytes())
    return folder


def _read_wave(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def noisy_photos(stem: Path, half: int) -> Path:
    arrays = {name: array[half:32:2] for name, array in trained.noisy_photos().items()}
    np.savez(file := stem.with_suffix(".npz"), **arrays)
    return file


# Each of these compares a built model with its library.


def _same(what: str, ours: list[Any], theirs: list[Any]) -> Agreement:
    equal = sum(a == b for a, b in zip(ours, theirs, strict=True))
    return Agreement(f"same {what} for {equal} of {len(theirs)}", equal == len(theirs))


def _same_scored(what: str, ours: list[Any], theirs: list[Any], key: str) -> Agreement:
    same = _same(what, *([each[key] for each in side] for side in (ours, theirs)))
    gap = max(abs(a["score"] - b["score"]) for a, b in zip(ours, theirs, strict=True))
    return Agreement(f"{same.words}, scores within {gap:.1e}", same.holds and gap <= _SCORE_SLACK)


def text_labels(trial: Trial) -> Agreement:
    theirs = trial.pipeline("text-classification")(trial.lines())
    return _same_scored("label", trial.answers(), theirs, "label")


def picture_labels(trial: Trial) -> Agreement:
    ours, ranked = trial.answers(), trial.pipeline("image-classification")(trial.pictures())
    found = _same_scored("label", ours, [best for best, *_ in ranked], "label")
    close = [
        f"; ours is its second, at {second['score']:.3f} against {best['score']:.3f}"
        for answer, (best, second, *_) in zip(ours, ranked, strict=True)
        if answer["label"] == second["label"]
    ]
    return found._replace(words=found.words + "".join(close))


def timm_labels(trial: Trial) -> Agreement:
    import timm
    import torch

    model = timm.create_model(f"hf-hub:{trial.repository}@{trial.revision}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        best = model(torch.stack(list(map(prepare, trial.pictures())))).softmax(1).max(1)
    name = timm.data.ImageNetInfo().index_to_description
    theirs = [{"label": name(int(i)), "score": float(s)} for s, i in zip(*best, strict=True)]
    return _same_scored("label", trial.answers(), theirs, "label")


def embeddings(trial: Trial) -> Agreement:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(trial.repository, revision=trial.revision, device="cpu")
    ours = np.array([each["embedding"] for each in trial.answers()])
    cosine = float(model.similarity_pairwise(ours, model.encode(trial.lines())).min())
    return Agreement(f"lowest cosine {cosine:.6f} of {len(ours)}", cosine >= _LEAST_COSINE)


def spans(trial: Trial) -> Agreement:
    """transformers 5 has no pipeline for these, so its model is searched for the best span."""
    import torch
    import transformers

    model, tokenizer = (
        kind.from_pretrained(trial.repository, revision=trial.revision)
        for kind in (transformers.AutoModelForQuestionAnswering, transformers.AutoTokenizer)
    )
    theirs = []
    for pair in map(json.loads, trial.lines()):
        windows, found = tokenizer(pair["question"], pair["context"], **_WINDOWS), []
        for index, tokens in enumerate(windows.encodings):
            with torch.no_grad():
                logits = model(torch.tensor([windows["input_ids"][index]]))
            inside = [0, *(n for n, side in enumerate(tokens.sequence_ids) if side == 1)]
            starts, ends = (each[0, inside].softmax(0).tolist() for each in logits.values())
            score, *places = max(
                (starts[a] * ends[b], inside[a], inside[b])
                for a in range(1, len(inside))
                for b in range(a, min(a + 15, len(inside)))
            )
            (start, _), (_, end) = (tokens.word_to_chars(tokens.word_ids[n], 1) for n in places)
            found.append((score, pair["context"][start:end]))
        theirs.append(max(found)[1])
    return _same("answer", [each["answer"] for each in trial.answers()], theirs)


def entities(trial: Trial) -> Agreement:
    ask = trial.pipeline("token-classification")
    found = ask(trial.lines(), aggregation_strategy="first", stride=_WINDOWS["stride"])
    theirs = {
        (n, e["entity_group"], e["start"], e["end"]) for n, each in enumerate(found) for e in each
    }
    ours = {
        (n, e["label"], e["start"], e["end"])
        for n, each in enumerate(trial.answers())
        for e in each["entities"]
    }
    return Agreement(
        f"{len(ours & theirs)} of both sides' {len(ours | theirs)} entities", ours == theirs
    )


def relevance(trial: Trial) -> Agreement:
    from sentence_transformers import CrossEncoder

    pairs = [tuple(json.loads(line).values()) for line in trial.lines()]
    theirs = CrossEncoder(trial.repository, revision=trial.revision, device="cpu").predict(pairs)
    gap = float(np.abs([each["score"] for each in trial.answers()] - theirs).max())
    words = f"{len(pairs)} scores within {gap:.1e}, on a range of {np.ptp(theirs):.0f}"
    return Agreement(words, gap <= _SCORE_SLACK * max(1, np.ptp(theirs) / 10))


def boxes(trial: Trial) -> Agreement:
    import torch
    from transformers.utils import ModelOutput

    pipeline, ours, theirs = trial.pipeline("object-detection"), [], []
    classes = {name: index for index, name in pipeline.model.config.id2label.items()}
    for picture, answer in zip(trial.pictures(), trial.answers(), strict=True):
        outputs = ModelOutput({n: torch.tensor(answer[n])[None] for n in ("logits", "pred_boxes")})
        read = pipeline.image_processor.post_process_object_detection
        (found,) = read(outputs, 0, [picture.size[::-1]])
        ours.append(np.column_stack([found["labels"], found["scores"], found["boxes"].int()])[None])
        rows = [
            [classes[each["label"]], each["score"], *each["box"].values()]
            for each in pipeline(picture, threshold=0)
        ]
        theirs.append(np.array(rows)[None])
    share = detr.matched_boxes(theirs, ours)
    return Agreement(f"{share:.0%} of confident boxes matched in {len(ours)} pictures", share == 1)


def encoded_speech(trial: Trial) -> Agreement:
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    pipeline = trial.pipeline("automatic-speech-recognition")
    how = {"language": "en", "task": "transcribe", "num_beams": 1}
    theirs = [pipeline(sound, generate_kwargs=how)["text"] for sound in trial.sounds()]
    encoded = torch.tensor(np.stack([each["last_hidden_state"] for each in trial.answers()]))
    tokens = pipeline.model.generate(encoder_outputs=BaseModelOutput(encoded), **how)
    ours = pipeline.tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return _same("transcript", ours, theirs)


def transcripts(trial: Trial) -> Agreement:
    pipeline = trial.pipeline("automatic-speech-recognition")
    theirs = [pipeline(sound)["text"] for sound in trial.sounds()]
    return _same("transcript", [each["text"] for each in trial.answers()], theirs)


def next_tokens(trial: Trial) -> Agreement:
    pipeline = trial.pipeline("text-generation")
    found = pipeline(trial.lines(), max_new_tokens=1, do_sample=False, return_tensors=True)
    theirs = [each["generated_token_ids"][-1] for (each,) in found]
    return _same("next token", [each["token_id"] for each in trial.answers()], theirs)


def drawings(trial: Trial) -> Agreement:
    import torch
    from diffusers import DDIMPipeline

    pipeline = DDIMPipeline.from_pretrained(trial.repository, revision=trial.revision)

    def draw() -> list[np.ndarray]:
        how = {"num_inference_steps": 10, "output_type": "np", "generator": torch.manual_seed(0)}
        return [2 * pipeline(batch_size=4, **how).images - 1]

    theirs = draw()
    with trtsmith.load(trial.model) as runner:
        # The graph needs the engine's manifest too, to stand in for the UNet.
        runner.manifest = json.loads(trial.model.with_name("model.engine.json").read_text())
        pipeline.unet = runner.as_module()
        psnr = ddpm.lowest_psnr(theirs, draw())
    return Agreement(f"PSNR {psnr:.1f} dB on the worst of 4 pictures", psnr >= _LEAST_PSNR)


class Model(NamedTuple):
    repository: str
    revision: str
    samples: Callable[[Path, int], Path]
    compare: Callable[[Trial], Agreement]


MODELS = {
    "sentiment": Model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "714eb0fa89d2f80546fda750413ed43d93601a13",
        texts,
        text_labels,
    ),
    "embeddings": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        texts,
        embeddings,
    ),
    "questions": Model(
        "distilbert/distilbert-base-cased-distilled-squad",
        "564e9b582944a57a3e586bbb98fd6f0a4118db7f",
        questions,
        spans,
    ),
    "entities": Model(
        "dslim/bert-base-NER", "d1a3e8f13f8c3566299d95fcfc9a8d2382a9affc", stories, entities
    ),
    "reranking": Model(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "233902d25c440f23af6f7d6e94d2946bac0bee0a",
        questions,
        relevance,
    ),
    "images": Model(
        "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19", photos, picture_labels
    ),
    "timm": Model(*trained.RESNET18, photos, timm_labels),
    "detection": Model(
        "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", few_photos, boxes
    ),
    "speech-encoder": Model(
        "openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af", sounds, encoded_speech
    ),
    "transcription": Model(
        "facebook/wav2vec2-base-960h",
        "22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
        sounds,
        transcripts,
    ),
    "language": Model(
        "distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa", texts, next_tokens
    ),
    "diffusion": Model(*trained.DDPM, noisy_photos, drawings),
}


def measure(model: Model, folder: Path) -> tuple[list[str], bool]:
    """Return a model's cells, and whether it built and agrees."""
    data, others = (model.samples(folder / n, half) for half, n in enumerate(("data", "others")))
    engine, graph = folder / "model.engine", folder / "given.onnx"
    name = f"hf://{model.repository}@{model.revision}"
    command = "build", name, "-o", engine, "--data", data, "--save-onnx", graph, "--json"
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "trtsmith", *command], stdout=subprocess.PIPE)
    seconds = f"{time.perf_counter() - start:.0f}"
    if done.returncode:
        return [f"failed with status {done.returncode}", seconds, "", ""], False
    result = json.loads(done.stdout)
    found = model.compare(Trial(engine if find_gpu() else graph, *model[:2], others))
    verdict = f"passed, error {result['verification']['error']:.1e}"
    return [verdict, seconds, f"{result['mix']['narrow_share']:.1%}", found.words], found.holds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(MODELS))
    kinds = parser.parse_args().kinds or list(MODELS)
    if unknown := [kind for kind in kinds if kind not in MODELS]:
        parser.error(f"There is no kind {unknown[0]!r}. Choose from {', '.join(MODELS)}.")
    whose = "engine's" if find_gpu() else "graph's"
    print(f"| model | verdict | seconds | in FP16 | the {whose} agreement with its library |")
    print("|---|---|--:|--:|---|", flush=True)
    agreed = []
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            cells, holds = measure(MODELS[kind], Path(folder))
        print(f"| `{MODELS[kind].repository}` |", " | ".join(cells), "|", flush=True)
        agreed.append(holds)
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
