"""Tiny seeded models, saved as their libraries save them."""

import json
import wave
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from trtsmith.frontends.frameworks.libraries.pretrained import trial_picture

WORDS = [
    "a",
    "the",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "in",
    "mat",
    "park",
    "good",
    "bad",
    "very",
    "who",
    "where",
    "yes",
    "is",
    "it",
    ".",
    ",",
    "?",
    "'",
    "##s",
]
SENTENCES = [
    "The cat sat on the mat.",
    "Very good.",
    "A dog ran in the park, a very very very bad dog ran on the mat in the park.",
    "Who is it?",
    "The cats sat.",
]
SIZES = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)


def tokenizer(folder):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    made = transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})
    made.model_max_length = 40
    made.save_pretrained(folder)
    return made


def saved(model_class, config, folder):
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.save_pretrained(folder)
    return model


def bert(folder, head="ForSequenceClassification", **settings):
    config = transformers.BertConfig(
        vocab_size=len(tokenizer(folder)), max_position_embeddings=64, initializer_range=0.3,
        **SIZES | {"id2label": {0: "O", 1: "sad", 2: "glad"}} | settings,
    )  # fmt: skip
    return saved(getattr(transformers, f"Bert{head}"), config, folder)


def gpt2(folder):
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer(folder)), n_embd=16, n_layer=1, n_head=2, n_positions=64,
        initializer_range=0.3, bos_token_id=2, eos_token_id=3,
    )  # fmt: skip
    return saved(transformers.GPT2LMHeadModel, config, folder)


def resnet(folder, processor):
    processor.save_pretrained(folder)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label={0: "cat", 1: "dog", 2: "fox"}
    )
    return saved(transformers.ResNetForImageClassification, config, folder)


def wav2vec2(folder, masked):
    Path(folder).mkdir()
    letters = {letter: index for index, letter in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABCDEFG"])}  # fmt: skip
    Path(folder, "vocab.json").write_text(json.dumps(letters))
    transformers.Wav2Vec2CTCTokenizer(f"{folder}/vocab.json").save_pretrained(folder)
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000, return_attention_mask=masked)  # fmt: skip
    extractor.save_pretrained(folder)
    config = transformers.Wav2Vec2Config(
        vocab_size=len(letters), conv_dim=(8, 8), conv_kernel=(40, 30), conv_stride=(20, 20),
        num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, initializer_range=0.5,
        feat_extract_norm="layer" if masked else "group", do_stable_layer_norm=masked, **SIZES,
    )  # fmt: skip
    return saved(transformers.Wav2Vec2ForCTC, config, folder)


def sentences(name="sentences.txt"):
    Path(name).write_text("\n".join(SENTENCES))
    return name


def photos(folder="photos"):
    Path(folder).mkdir()
    whole = Image.fromarray(trial_picture())
    pictures = [whole, whole.crop((30, 0, 181, 257)), whole.crop((0, 90, 333, 201))]
    pictures += [whole.crop((0, 0, width, 64)) for width in (67, 69)]  # These have odd margins.
    for index, picture in enumerate(pictures):
        picture.save(f"{folder}/{index}.png")
    return pictures


def write_wave(path, levels, rate):
    """Write (time,) or (time, channels), and return what 16 bits keep of it."""
    whole = (np.asarray(levels) * 32767).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((whole.size // len(whole), 2, rate, 0, "NONE", ""))
        file.writeframes(whole.tobytes())
    return whole.astype(np.float32) / 32768
