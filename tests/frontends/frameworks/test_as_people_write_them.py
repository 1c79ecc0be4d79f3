"""Models with the habits of real code: narrow types, fast paths and records."""

import dataclasses
from pathlib import Path

import models
import numpy as np
import pytest

import trtsmith

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.frameworks
X = models.random(3, 8)


def assert_gives(source, expected, inputs, **options):
    trtsmith.export(source, "m.onnx", **options or {"shapes": {"x": "1:2:4,8"}})
    found = next(iter(trtsmith.load("m.onnx")(inputs).values()))
    assert models.error(found, np.asarray(expected)) < 1e-5


class Narrow(nn.Linear):
    def __init__(self, how):
        super().__init__(8, 4)
        self.how = how

    def forward(self, x):
        if self.how == "autocast":
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()
        return super().forward(x.half() if self.how == "half" else x.to(dtype=torch.float16))


@pytest.mark.parametrize("how", ["autocast", "half", "to"])
@torch.no_grad()
def test_code_that_asks_for_16_bits_is_taken_in_fp32(how):
    model = Narrow(how) if how == "autocast" else Narrow(how).half()
    assert_gives(model, torch.tensor(X) @ model.weight.float().T + model.bias.float(), X)
    with torch.autocast("cpu", torch.bfloat16):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


@torch.no_grad()
def test_a_program_in_bf16():
    model = nn.Linear(8, 4).bfloat16()
    program = torch.export.export(
        model, (torch.ones(2, 8).bfloat16(),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    assert_gives(
        program, torch.tensor(X) @ model.weight.float().T + model.bias.float(), X, batch="1:2:4"
    )
    assert model.weight.dtype == torch.bfloat16


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2, nn.LayerNorm(8)
        )
        nn.init.normal_(self.encoder.norm.bias)

    def forward(self, x, pad):
        return self.encoder(x, src_key_padding_mask=pad)


@pytest.mark.parametrize("at_the_end", [True, False])
@torch.no_grad()
def test_an_encoder_gives_its_padding_what_its_fast_path_does(at_the_end):
    model, pad = Padded().eval(), np.arange(6) >= np.array([[6], [2]])
    data = {"x": models.random(2, 6, 8), "pad": pad}
    inputs = data | {"pad": pad if at_the_end else pad[:, ::-1].copy()}
    assert_gives(
        model, model(*map(torch.tensor, inputs.values())), inputs, data=data, batch="1:2:4"
    )


@torch.no_grad()
def test_a_mixture_of_experts():
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1)
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=20, num_hidden_layers=1, num_local_experts=4, **sizes)
    ).eval()
    ids = np.int64([[3, 9, 4, 17, 1]])
    assert_gives(
        model,
        model(torch.tensor(ids)).logits,
        {"input_ids": ids},
        shapes={"input_ids": "1,2:4:8"},
        past_tokens=0,
    )


@torch.no_grad()
def test_a_local_record_keeps_its_class_and_is_not_set_up_twice():
    @dataclasses.dataclass(frozen=True)
    class Sample:
        x: object
        gain: float

        def __post_init__(self):
            object.__setattr__(self, "gain", 2 * self.gain)

        def louder(self):
            return self.x * self.gain

    class Model(nn.Module):
        def forward(self, sample):
            return sample.louder()

    assert_gives(Model(), 6 * X, X, example_inputs=(Sample(torch.ones(2, 8), 3.0),), batch="1:2:4")


class Windows(nn.Module):
    def forward(self, x):
        length = x.shape[1]
        if spare := -length % 4:
            x = nn.functional.pad(x, (0, spare))
        return x.reshape(-1, 4).softmax(1).reshape(1, -1)[:, :length]


@pytest.mark.parametrize("length", [8, 14])
def test_code_that_pads_only_where_it_must(length):
    x = models.random(1, length)
    assert_gives(Windows(), Windows()(torch.tensor(x)), x, shapes={"x": "1,8:16:32"})


class Denoiser(nn.Module):
    def forward(self, x):
        window = torch.hann_window(16)
        bins = torch.stft(x, 16, 4, window=window, return_complex=True)
        return torch.istft(bins * bins.abs().sigmoid(), 16, 4, window=window)


def test_the_way_back_from_a_spectrogram_builds():
    quick = dict(exact_budget=0, targets="sm86", precision="fp32", save_onnx="m.onnx")
    trtsmith.build(Denoiser(), "m.engine", shapes={"x": "1,32:64:128"}, **quick)
    x = models.random(1, 100)
    assert (
        models.error(trtsmith.load("m.onnx")(x)["output"], Denoiser()(torch.tensor(x)).numpy())
        < 1e-4
    )


def test_keras_with_a_mixed_policy_keeps_it():
    keras = pytest.importorskip("keras")
    x, mixed = (
        keras.Input((4, 4, 3), name="x"),
        keras.layers.GlobalAveragePooling2D(dtype="mixed_float16"),
    )
    pixels = models.random(2, 4, 4, 3)
    assert_gives(keras.Model(x, mixed(x)), pixels.mean((1, 2)), pixels, batch="1:2:4")
    assert mixed.dtype_policy.name == "mixed_float16"


def test_tensorflow_lite_is_named():
    Path("m.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(64))
    with pytest.raises(trtsmith.InputError, match="is a TensorFlow Lite model"):
        trtsmith.export("m.tflite", "m.onnx")
