"""Trained models from Hugging Face, built from their PyTorch modules."""

import models
import numpy as np
import pytest

import trtsmith

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks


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
    module = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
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
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = dict(tokenizer(sentences, padding=True, return_tensors="np"))
    options = {"data": inputs, "shapes": {"input_ids": "1:2:4,4:16:32"}}
    module = transformers.BertModel.from_pretrained(name)
    build_and_compare(module, inputs, "last_hidden_state", **options)


def test_a_diffusion_unet():
    module = pytest.importorskip("diffusers").UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    inputs = {"sample": models.random(2, 3, 32, 32), "timestep": np.array([980, 20])}
    build_and_compare(module, inputs, "sample_output", data=inputs, batch="1:2:2")
