"""Trained models from Hugging Face, built from their PyTorch modules."""

import models
import numpy as np
import pytest

import trtsmith

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.network]

REVISIONS = {
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "google/ddpm-cifar10-32": "267b167dc01f0e4e61923ea244e8b988f84deb80",
}


def pinned(kind, name):
    return kind.from_pretrained(name, revision=REVISIONS[name])


def build_and_compare(module, inputs, output, **options):
    result = trtsmith.build(
        module, "m.engine", save_onnx="m.onnx", exact_budget=0, targets=["sm86"], **options
    )
    assert result.mix.narrow_share > 0.9
    with torch.no_grad():
        expected = module(**{name: torch.from_numpy(a) for name, a in inputs.items()})[0]
    assert models.error(trtsmith.load("m.onnx")(inputs)[output], expected.numpy()) < 1e-2


def test_resnet50():
    transformers = pytest.importorskip("transformers")
    module = pinned(transformers.AutoModelForImageClassification, "microsoft/resnet-50")
    inputs = {"pixel_values": models.random(2, 3, 224, 224)}
    build_and_compare(module, inputs, "logits", shapes={"pixel_values": "1:2:2,3,224,224"})


def test_bert():
    transformers = pytest.importorskip("transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = [
        "The engine is ready.",
        "Short.",
        "A longer sentence sets the padding of the rest.",
    ]
    tokenizer = pinned(transformers.AutoTokenizer, name)
    inputs = dict(tokenizer(sentences, padding=True, return_tensors="np"))
    options = {"data": inputs, "shapes": {"input_ids": "1:2:4,4:16:32"}}
    module = pinned(transformers.BertModel, name)
    build_and_compare(module, inputs, "last_hidden_state", **options)


def test_a_diffusion_unet():
    module = pinned(pytest.importorskip("diffusers").UNet2DModel, "google/ddpm-cifar10-32")
    inputs = {"sample": models.random(2, 3, 32, 32), "timestep": np.array([980, 20])}
    build_and_compare(module, inputs, "sample_output", data=inputs, batch="1:2:2")
