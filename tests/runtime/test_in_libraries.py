"""Engines in the pipelines of transformers and diffusers, and with a key-value cache."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import stand_in_tensorrt

import trtsmith
from trtsmith import InputError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.frameworks

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
SMALL = dict(vocab_size=len(WORDS), hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3)  # fmt: skip


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def load(request):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
        request.getfixturevalue("monkeypatch").setattr(torch.cuda, "is_available", lambda: False)
    return trtsmith.load


def built(folders, model, **options):
    path = folders.mktemp("model") / "m.engine"
    result = stand_in_tensorrt.build(
        model.eval(), path, precision="fp32", exact_budget=0, **options
    )
    return model, result


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(**SMALL, hidden_dim=16, id2label={0: "no", 1: "yes"})
    model = transformers.DistilBertForSequenceClassification(config)
    return built(tmp_path_factory, model, shapes={"input_ids": "1:2:2,2:4:8"})


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SMALL, num_key_value_heads=1, intermediate_size=16, eos_token_id=None
    )
    ids = np.random.default_rng(0).integers(0, len(WORDS), (4, 4))
    data = {"input_ids": ids, "attention_mask": np.tri(4, dtype=np.int64)}
    options = {"shapes": {"input_ids": "1:2:2,1:3:5"}, "data": data, "past_tokens": 12}
    return built(tmp_path_factory, transformers.LlamaForCausalLM(config), **options)


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "mid_block_type": None,
    }
    model = diffusers.UNet2DModel(
        8, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks
    )
    return built(
        tmp_path_factory, model, example_inputs=(torch.randn(2, 3, 8, 8), torch.tensor([9, 9]))
    )


def test_an_engine_serves_in_a_pipeline_of_transformers(classifier, load, caplog):
    model, result = classifier
    tokenizer = transformers.DistilBertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]  # As BERT's.
    texts = ["a good film a good film", "bad", "a bad film"]
    expected = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, device="cpu"
    )(texts)
    with load(result.path) as engine:
        module = engine.as_module()
        pipe = transformers.pipeline("text-classification", module, tokenizer=tokenizer)
        assert "DistilBertForSequenceClassification" in repr(pipe)
        assert pipe(texts, batch_size=2) == [
            each | {"score": pytest.approx(each["score"], abs=5e-3)} for each in expected
        ]
        ids = torch.tensor([[2, 6, 3]])
        assert type(module(ids)) is type(model(ids))
        (logits,) = module(ids, return_dict=False)
        torch.testing.assert_close(logits, model(ids).logits, atol=2e-2, rtol=0)
        assert (module.config.hidden_size, module.half().dtype) == (16, torch.half)
        with pytest.raises(InputError, match="without the argument 'labels'"):
            module(ids, labels=torch.ones(1))


@pytest.mark.parametrize("in_keywords", [False, True])
def test_token_types_that_the_model_reads_are_not_dropped(in_keywords):
    class Typed(transformers.DistilBertModel):
        def forward(self, input_ids, **keywords):
            return super().forward(input_ids + keywords.get("token_type_ids", 0))

    if in_keywords:
        source = Typed(transformers.DistilBertConfig(**SMALL, hidden_dim=16))
    else:
        source = transformers.BertModel(transformers.BertConfig(**SMALL, intermediate_size=16))
    ids = torch.tensor([[2, 6, 3]])
    trtsmith.export(source.eval(), "m.onnx", example_inputs=(ids,))
    with trtsmith.load("m.onnx") as model, pytest.raises(InputError, match="'token_type_ids'"):
        model.as_module()(ids, token_type_ids=torch.ones_like(ids))


def test_a_manifest_names_nothing_that_is_imported_or_called(classifier, load):
    Path("planted.py").write_text("raise SystemExit('imported')")
    with load(classifier[1].path) as engine, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        manifest = json.loads(json.dumps(engine.manifest))
        structure = manifest["structure"]
        structure["result"]["class"] = ["planted", "Output"]
        structure["library"] |= {
            "name": "planted",
            "model": "planted.Model",
            "attributes": {"forward": 1},
        }
        engine.manifest = manifest
        assert engine.as_module()(torch.tensor([[2, 3]])).logits.shape == (1, 2)
        assert "planted" not in sys.modules


def test_an_engine_serves_as_the_unet_of_a_pipeline_of_diffusers(unet, load):
    diffusers, (model, result) = pytest.importorskip("diffusers"), unet
    pipe = diffusers.DDIMPipeline(model, diffusers.DDIMScheduler())

    def draw():
        return pipe(
            2, torch.Generator().manual_seed(0), num_inference_steps=3, output_type="np"
        ).images

    expected, x = draw(), torch.randn(2, 3, 8, 8)
    with load(result.path) as engine:
        pipe.unet = engine.as_module()
        np.testing.assert_allclose(draw(), expected, atol=2e-2)
        assert type(pipe.unet(x, 5)) is type(model(x, 5))
        torch.testing.assert_close(
            pipe.unet(x, 5, return_dict=False)[0], model(x, 5).sample, atol=2e-2, rtol=0
        )


def test_a_greedy_loop_over_the_cache_writes_what_generate_does(decoder, load):
    model, result = decoder
    cache = ["0.key", "0.value", "mask"]
    assert [s.name for s in result.inputs] == [
        "input_ids",
        "attention_mask",
        *(f"past_key_values.{n}" for n in cache),
    ]
    assert [s.name for s in result.outputs] == ["logits", *(f"present.{n}" for n in cache)]
    checked = {
        (c.shapes["input_ids"][1], c.shapes["past_key_values.0.key"][2])
        for c in result.verification.cases
    }
    assert checked >= {(1, 0), (3, 0), (1, 6), (5, 12)}
    ids, mask = (
        torch.tensor([[5, 6, 7, 8], [0, 0, 8, 5]]),
        torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]]),
    )
    expected = model.generate(ids, attention_mask=mask, max_new_tokens=4, do_sample=False)[:, 4:]
    with load(result.path) as engine:
        call, written = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}, []
        for _ in range(4):
            outputs = engine(call)
            written.append(outputs.pop("logits")[:, -1:].argmax(-1))
            call = {name.replace("present", "past_key_values"): a for name, a in outputs.items()}
            call["input_ids"] = written[-1]
        assert np.hstack(written).tolist() == expected.tolist()
        del call["past_key_values.mask"]
        with pytest.raises(InputError, match=r"missing 'past_key_values\.mask'"):
            engine(call)

        module, kept = engine.as_module(), transformers.DynamicCache()
        on = module.device
        module(ids.to(on), attention_mask=mask.to(on), past_key_values=kept)
        longer = torch.nn.functional.pad(mask, (0, 1), value=1).to(on)
        step = module(expected[:, :1].to(on), attention_mask=longer, past_key_values=kept)
        assert step.logits[:, 0].argmax(-1).tolist() == expected[:, 1].tolist()
        assert step[1] is kept and kept.get_seq_length() == 5
