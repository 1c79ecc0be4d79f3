"""Tiny saved models answer from files as their libraries do."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import models
import numpy as np
import pytest

import trtsmith
from trtsmith.core.shapes import resolve_profiles, spell
from trtsmith.core.tensors import TensorSpec
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.frontends.frameworks.opening import open_model
from trtsmith.frontends.hub.opening import resolve
from trtsmith.frontends.sources.opening import gather_clues
from trtsmith.frontends.sources.signature import infer_inputs, tied
from trtsmith.prepare.samples import open_data
from trtsmith.tasks.data.audio import decode
from trtsmith.tasks.results.answers import read_as

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
saved_models = pytest.importorskip("saved_models")
transformers_facts = pytest.importorskip(
    "trtsmith.frontends.frameworks.libraries.transformers_facts"
)
pytestmark = pytest.mark.frameworks
SENTENCES = saved_models.SENTENCES


class Opened:
    """A saved model with all that a build gives it, but for the export."""

    def __init__(self, folder, **options):
        origin, self.spec = resolve(folder, BuildSpec(**options))
        self.adapter = open_model(origin, None, {})
        self.inputs = infer_inputs(self.adapter.parameters, gather_clues(self.spec, None, None))
        self.profiles = resolve_profiles(self.inputs, self.spec.shapes, self.spec.batch)
        self.ranges = {name: spell(axes) for name, axes in self.profiles[0].items()}
        self.notes = " ".join(self.spec.pretrained.notes)

    def batches(self):
        return list(open_data(self.spec, self.spec.for_files).inputs.batches(self.inputs, self.profiles))  # fmt: skip

    def answers(self):
        processor, found = self.spec.pretrained.processor, []
        for batch in self.batches():
            outputs, lead = self.adapter.run(dict(batch)), next(iter(batch.values()))
            for row, item in enumerate(batch.contents or [None] * len(lead)):
                found.append(
                    read_as(processor, {n: a[row] for n, a in outputs.items()}, item, lead.shape[1])
                )
        return found


def assert_alike(ours, theirs, *keys, within=2e-4):
    assert [[a[k] for k in keys] for a in ours] == [[b[k] for k in keys] for b in theirs]
    assert [a["score"] for a in ours] == pytest.approx([b["score"] for b in theirs], abs=within)


def test_a_saved_classifier_builds_and_answers_without_its_folder():
    saved_models.bert("bert")
    quick = dict(exact_budget=0, targets="sm86", save_onnx="m.onnx")
    result = trtsmith.build("bert", "m.engine", data=saved_models.sentences(), **quick)
    assert "--shape input_ids=1:8:16,2:40:40" in result.notes[0]
    theirs = transformers.pipeline("text-classification", "bert")(SENTENCES)
    manifest = json.loads(Path("m.engine.json").read_text())
    assert not any(str(Path.cwd()).encode() in file.read_bytes() for file in Path().glob("m.*"))
    assert [each["name"] for each in manifest["inputs"]] == ["input_ids", "attention_mask", "token_type_ids"]  # fmt: skip
    shutil.rmtree("bert")
    ours = trtsmith.run("m.onnx", "sentences.txt").answers
    assert [each["label"] for each in ours] == [each["label"] for each in theirs]
    assert [a["score"] for a in ours] == pytest.approx([b["score"] for b in theirs], abs=5e-3)


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_scores_follow_the_problem(problem):
    saved_models.bert("bert", problem_type=problem)
    opened = Opened("bert", data=saved_models.sentences(), batch="1:2:4")
    assert [batch["input_ids"].shape for batch in opened.batches()] == [(2, 16), (2, 32), (1, 16)]
    theirs = transformers.pipeline("text-classification", "bert")(SENTENCES)
    assert_alike(opened.answers(), theirs, "label")


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_entities_are_whole_words_also_in_a_long_text(on_gpu):
    saved_models.bert(
        "bert", "ForTokenClassification", id2label=dict(enumerate(["O", "B-A", "I-A", "I-B"]))
    )
    texts = [*SENTENCES, "Zebras cats é. " + " ".join(SENTENCES * 3)]
    ask = transformers.pipeline(
        "token-classification", "bert", aggregation_strategy="first", stride=10
    )
    job, name = (trtsmith.build, "m.engine") if on_gpu else (trtsmith.export, "m.onnx")
    result = job("bert", name, data=saved_models.sentences(), precision="fp32")
    assert "the answers equal those of transformers' pipeline" in " ".join(result.notes)
    with trtsmith.load(name) as model:
        found = model.predict(texts)
    assert found[-1]["windows"] > 3 and found[-1]["entities"][-1]["end"] > 300
    count = len(texts) - (importlib.metadata.version("tokenizers") == "0.23.2")  # It loses windows.
    theirs = [each | {"label": each["entity_group"]} for own in ask(texts[:count]) for each in own]
    ours = [entity for each in found[:count] for entity in each["entities"]]
    assert_alike(ours, theirs, "label", "start", "end", within=2e-3 if on_gpu else 2e-4)


def test_an_answer_that_differs_from_the_librarys_fails_the_build(monkeypatch):
    saved_models.bert("bert")
    monkeypatch.setattr(transformers_facts, "_activation", lambda _: "sigmoid")
    with pytest.raises(
        trtsmith.ToleranceError, match=r"would not answer as the model's library.*'Very good"
    ):
        trtsmith.export("bert", "m.onnx", data=saved_models.sentences())
    assert not Path("m.onnx").exists()


def test_a_question_finds_its_answer_at_the_end_of_a_long_context():
    model = saved_models.bert("bert", "ForQuestionAnswering", id2label=None, num_hidden_layers=0)
    mat = saved_models.tokenizer("bert").convert_tokens_to_ids("mat")
    embeddings = model.bert.embeddings.word_embeddings.weight.data
    embeddings[mat] *= 50
    model.qa_outputs.weight.data[:] = embeddings[mat] / embeddings[mat].norm() * 5
    model.save_pretrained("bert")
    trtsmith.export("bert", "m.onnx", precision="fp32")
    context = "A dog ran in the park. " * 30 + "The cat sat on the mat."
    with trtsmith.load("m.onnx") as reader:
        (found,), (cut,) = (
            reader.predict([("Where?", context)], truncate=t) for t in (False, True)
        )
        assert (found["answer"], found["end"]) == ("mat", len(context) - 1) and cut["truncated"]
        with pytest.raises(trtsmith.InputError, match="no room to advance"):
            reader.predict([("Where? " * 15, context)])


@pytest.mark.ultralytics
def test_a_cross_encoder_keeps_its_activation_and_prompt():
    library = pytest.importorskip("sentence_transformers")
    saved_models.bert("bert", id2label={0: "fit"})
    model = library.CrossEncoder("bert", activation_fn=torch.nn.Identity(), prompts={"q": "who is "}, default_prompt_name="q")  # fmt: skip
    model.save("ranker", create_model_card=False)
    assert "sentence-transformers' CrossEncoder" in " ".join(trtsmith.export("ranker", "m.onnx", precision="fp32").notes)  # fmt: skip
    pairs = [("cat", text * 4) for text in SENTENCES]
    ours = [each["score"] for each in trtsmith.load("m.onnx").predict(pairs)]
    assert ours == pytest.approx(model.predict(pairs).tolist(), abs=1e-4)


def test_a_detectors_boxes_are_compared_with_the_librarys():
    transformers.YolosImageProcessorPil(
        size={"height": 32, "width": 48}, resample=0
    ).save_pretrained("m")
    config = transformers.YolosConfig(image_size=[32, 48], num_detection_tokens=8, initializer_range=1.0, id2label=dict(enumerate('abcdef')), **saved_models.SIZES)  # fmt: skip
    saved_models.saved(transformers.YolosForObjectDetection, config, "m")
    pictures = saved_models.photos()
    result = trtsmith.export(
        "m", "m.onnx", data="photos", decode="boxes", precision="fp32", batch=1
    )
    assert "equal those of transformers' post_process_object_detection" in " ".join(result.notes)
    (best, *_), (ours,) = sorted(transformers.pipeline("object-detection", "m")(pictures[1], threshold=0), key=lambda b: -b["score"]), trtsmith.load("m.onnx").predict(pictures[1:2])  # fmt: skip
    assert ours["scores"][0] == pytest.approx(best["score"], abs=1e-3)


def test_a_question_is_answered_from_its_context():
    model, tokenizer = (
        saved_models.bert("bert", "ForQuestionAnswering", id2label=None),
        saved_models.tokenizer("t"),
    )
    Path("a.jsonl").write_text(json.dumps({"context": SENTENCES[0], "question": "Who sat?"}))
    tokens = tokenizer("Who sat?", SENTENCES[0], return_tensors="pt")
    starts, ends = (logits[0].tolist() for logits in model(**tokens).values())
    _, a, b = max((starts[a] + ends[b], a, b) for a in range(5, 12) for b in range(a, 12))
    (found,) = Opened("bert", data="a.jsonl").answers()
    assert (
        found["answer"] == SENTENCES[0][tokens.token_to_chars(a)[0] : tokens.token_to_chars(b)[1]]
    )
    with pytest.raises(trtsmith.InputError, match="is one text, and the model takes a pair"):
        Opened("bert", data=saved_models.sentences()).answers()


def test_the_next_token_follows_the_last_real_one():
    model, tokenizer = saved_models.gpt2("gpt2"), saved_models.tokenizer("gpt2")
    last = (model(**tokenizer(text, return_tensors="pt")).logits[0, -1] for text in SENTENCES)
    theirs = [{"token_id": int(x.argmax()), "score": x.softmax(0).max().item()} for x in last]
    assert_alike(Opened("gpt2", data=saved_models.sentences()).answers(), theirs, "token_id")
    assert "equal those of transformers' tokenizer and model" in " ".join(
        trtsmith.export("gpt2", "m.onnx").notes
    )


def test_beside_an_onnx_file_every_input_has_a_range_and_the_mask_stays_tied():
    saved_models.bert("bert")
    peers = [TensorSpec(name, "int64", (2, None)) for name in ("input_ids", "attention_mask")]
    origin, spec = resolve("bert", BuildSpec(), peers)
    assert {n: spell(a) for n, a in spec.shapes[0].items()} == dict.fromkeys(origin.inputs, "2,2:40:40")  # fmt: skip
    assert list(origin.inputs) == ["input_ids", "attention_mask"]
    apart = [TensorSpec(name, "int64", (2, f"{name}_1")) for name in origin.inputs]
    usual = {name: each.axes for name, each in origin.inputs.items()}
    assert {each.shape for each in tied(apart, usual)} == {(2, "input_ids_1")}


def test_a_model_that_padding_changes_is_not_padded():
    config = transformers.XLNetConfig(vocab_size=len(saved_models.tokenizer("m")), d_model=8, n_layer=1, n_head=2, d_inner=8, initializer_range=0.5, use_mems_eval=False)  # fmt: skip
    saved_models.saved(transformers.XLNetForSequenceClassification, config, "m")
    opened = Opened("m", data=saved_models.sentences())
    assert "each sample keeps its own length" in opened.notes
    assert_alike(opened.answers(), transformers.pipeline("text-classification", "m")(SENTENCES), "label")  # fmt: skip


def test_options_override_the_defaults():
    saved_models.bert("bert")
    ranges = Opened("bert", shapes={"input_ids": "2,4:8:12", "position_ids": "1,4:8:12"}).ranges
    assert ranges["attention_mask"] == "2,4:8:12" and ranges["position_ids"] == "1,4:8:12"
    saved_models.resnet("net", transformers.BitImageProcessorPil(size={"shortest_edge": 40}, crop_size=32))  # fmt: skip
    spec = Opened("net", shapes={"pixel_values": "1,3,64,64"}, mean=128).spec
    assert (spec.fit, spec.short_side, spec.mean) == ("crop", 80, (128,))
    assert spec.std == pytest.approx([68.5, 66.63, 70.32], abs=0.01)
    assert Opened("net", fit="letterbox").spec.short_side is None


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", dict(size={"height": 32, "width": 48})),
        ("ViT", dict(size={"height": 32, "width": 32}, do_normalize=False, do_rescale=False)),
        ("ConvNext", dict(size={"shortest_edge": 56})),
        ("Bit", dict(size={"shortest_edge": 72}, crop_size=64)),
        ("Detr", dict(size={"shortest_edge": 64, "longest_edge": 100})),
    ],
)
def test_images_are_prepared_as_by_the_processor(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    saved_models.resnet("net", processor)
    pictures, opened = saved_models.photos(), Opened("net", data="photos")
    assert opened.spec.processor.equals_its_processor
    ours = [row for batch in opened.batches() for row in batch["pixel_values"]]
    # Pillow may resize the axes in either order, which moves a pixel by one level.
    for row, picture in zip(ours, pictures, strict=True):
        assert models.error(row, processor(picture)["pixel_values"][0]) < 0.01
    assert {each["label"] for each in opened.answers()} <= {"cat", "dog", "fox"}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DeiT", dict(size={"height": 48, "width": 48}, crop_size={"height": 32, "width": 32})),
        (
            "DPT",
            dict(size={"height": 56, "width": 56}, keep_aspect_ratio=True, ensure_multiple_of=14),
        ),
    ],
)
def test_a_processor_that_is_not_imitated_prepares_the_pictures_itself(kind, settings):
    saved_models.resnet("net", getattr(transformers, f"{kind}ImageProcessorPil")(**settings))
    pictures = saved_models.photos()
    result = trtsmith.export("net", "m.onnx", data="photos", precision="fp32")
    assert "of transformers prepares them" in " ".join(result.notes)
    theirs = transformers.pipeline("image-classification", "net")(pictures)
    assert_alike(trtsmith.run("m.onnx", "photos").answers, [each[0] for each in theirs], "label")
    for job, words in [
        (lambda: Opened("net", frames="64,64"), "Drop --frames"),
        (lambda: trtsmith.export("m.onnx", "again.onnx", frames="64,64"), "Drop --frames"),
        (lambda: trtsmith.export("m.onnx", "again.onnx", fit="crop"), "--fit cannot apply"),
        (lambda: Opened("net", shapes={"pixel_values": "1,3,8,8"}), "--shape does not take"),
        (lambda: Opened("net", mean=0.5), "--mean cannot apply"),
        (lambda: trtsmith.run("m.onnx", "photos", fit="crop"), "--fit cannot apply"),
    ]:
        with pytest.raises(trtsmith.InputError, match=words):
            job()
    assert not Opened("net", fit="resize").spec.processor.image_processor


@pytest.mark.parametrize("masked", [True, False])
def test_sounds_are_transcribed_as_by_the_pipeline(masked):
    pytest.importorskip("av")
    saved_models.wav2vec2("m", masked)
    Path("sounds").mkdir()
    Path("sounds/transcripts.txt").write_text("Not a sound.")
    noises = (models.random(n).clip(-3, 3) / 3 for n in (5000, 7001, 9000))
    sounds = [saved_models.write_wave(f"sounds/{i}.wav", x, 8000) for i, x in enumerate(noises)]
    opened, pipeline = Opened("m", data="sounds"), transformers.pipeline("automatic-speech-recognition", "m")  # fmt: skip
    lengths = [batch["input_values"].shape[1] for batch in opened.batches()]
    assert lengths == ([8192, 16384] if masked else [5000, 7001, 9000])
    theirs = [pipeline(sound)["text"] for sound in sounds]
    assert all(theirs) and [each["text"] for each in opened.answers()] == theirs
    notes = trtsmith.export("m", "m.onnx", shapes={"input_values": "1,4000:8000:16000"}).notes
    assert "On 2 sounds of several sizes" in " ".join(notes)


def test_a_sound_that_the_extractor_cuts_is_named():
    pytest.importorskip("av")
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=2).save_pretrained("m")
    sizes = dict(
        d_model=12, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8
    )
    config = transformers.WhisperConfig(num_mel_bins=8, max_source_positions=100, **sizes)
    saved_models.saved(transformers.WhisperForConditionalGeneration, config, "m")
    Path("sounds").mkdir()
    for seconds in (2, 3):
        saved_models.write_wave(f"sounds/{seconds}.wav", models.random(seconds * 16000) / 9, 16000)
    opened = Opened("m", data="sounds")
    assert opened.batches()[0].details == [{"seconds": 2}, {"seconds": 3, "truncated": True}]
    assert opened.answers()[0]["last_hidden_state"].shape == (100, 12)


def test_a_sound_is_mixed_and_resampled():
    pytest.importorskip("av")
    tone = lambda rate: np.sin(np.arange(rate) * 2 * np.pi * 440 / rate)  # noqa: E731
    saved_models.write_wave("a.wav", np.outer(tone(44100), [0.8, 0.2]), 44100)
    assert models.error(decode(Path("a.wav"), 16000)[50:-50], tone(16000)[50:-50] / 2) < 1e-3
    Path("b.wav").write_text("Not a sound.")
    with pytest.raises(trtsmith.InputError, match=r"'b\.wav' is not audio"):
        decode(Path("b.wav"), 16000)


def test_made_up_weights_are_refused():
    saved_models.bert("bert", "Model")
    config = Path("bert/config.json")
    config.write_text(config.read_text().replace("BertModel", "BertForSequenceClassification"))
    with pytest.raises(trtsmith.InputError, match=r"lack 2 of the weights .* 'classifier\.bias'"):
        Opened("bert")


def test_a_models_own_code_runs_only_when_asked(monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(Path("modules").absolute()))  # fmt: skip
    saved_models.bert("bert")
    own = {"architectures": ["Own"], "auto_map": {"AutoModelForSequenceClassification": "own.Own"}}
    config = Path("bert/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    Path("bert/own.py").write_text(
        "import transformers\nopen('ran', 'w').close()\nclass Own(transformers.BertForSequenceClassification): pass"
    )
    with pytest.raises(trtsmith.InputError, match="then add --trust-remote-code"):
        Opened("bert")
    assert not Path("ran").exists()
    assert " is Own." in Opened("bert", trust_remote_code=True).notes and Path("ran").exists()


def test_the_parts_of_a_diffusers_pipeline():
    diffusers = pytest.importorskip("diffusers")
    from trtsmith.frontends.frameworks.libraries.diffusers import _conditions

    blocks = dict(block_out_channels=(8, 8), norm_num_groups=4, layers_per_block=1)
    diffusers.UNet2DConditionModel(
        8, down_block_types=["CrossAttnDownBlock2D"] * 2, up_block_types=["CrossAttnUpBlock2D"] * 2,
        cross_attention_dim=16, attention_head_dim=2, addition_embed_type="text_time",
        addition_time_embed_dim=2, projection_class_embeddings_input_dim=17, **blocks,
    ).save_pretrained("sd/unet")  # fmt: skip
    halves = dict(down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2)  # fmt: skip
    diffusers.AutoencoderKL(sample_size=16, **halves, **blocks).save_pretrained("sd/vae")
    tokenizer = saved_models.tokenizer("sd/tokenizer")
    config = transformers.CLIPTextConfig(vocab_size=len(tokenizer), eos_token_id=3, bos_token_id=2, **saved_models.SIZES)  # fmt: skip
    saved_models.saved(transformers.CLIPTextModel, config, "sd/text_encoder")
    Path("sd/model_index.json").write_text(
        json.dumps(dict.fromkeys(["unet", "vae", "text_encoder"]))
    )
    unet = Opened("sd", batch=2)
    assert unet.ranges == {
        "sample": "2,4,8,8", "timestep": "2", "encoder_hidden_states": "2,77,16",
        "added_cond_kwargs.text_embeds": "2,5", "added_cond_kwargs.time_ids": "2,6",
    }  # fmt: skip
    ones = {
        s.name: np.ones([a.opt for a in unet.profiles[0][s.name]], s.dtype) for s in unet.inputs
    }
    assert unet.adapter.run(ones)["sample_output"].shape == (2, 4, 8, 8)
    config = Path("sd/unet/config.json")
    refiner = {"projection_class_embeddings_input_dim": 26}
    assert _conditions(diffusers.configuration_utils.FrozenDict(json.loads(config.read_text()) | refiner))["added_cond_kwargs.time_ids"] == (5,)  # fmt: skip
    assert Opened("sd/vae").ranges == {"latents": "1:4:8,4,8,8"}
    assert Opened("sd/vae", component="encoder").ranges == {"sample": "1:4:8,3,16,16"}
    first = Opened("sd/text_encoder", data=saved_models.sentences()).batches()[0]
    assert {n: a.tolist() for n, a in first.items()} == {"input_ids": tokenizer(SENTENCES[:2], padding="max_length")["input_ids"]}  # fmt: skip


@pytest.mark.ultralytics  # These are kept apart too, as they need torchvision.
def test_a_sentence_encoder_keeps_its_pooling_and_prompt():
    library = pytest.importorskip("sentence_transformers")
    saved_models.bert("bert", "Model")
    model = library.SentenceTransformer("bert", prompts={"q": "who is "}, default_prompt_name="q")
    model[1].include_prompt = False
    model.save("encoder", create_model_card=False)
    ours = [a["embedding"] for a in Opened("encoder", data=saved_models.sentences()).answers()]
    assert models.error(np.array(ours), model.encode(SENTENCES)) < 1e-5


@pytest.mark.ultralytics
def test_a_model_of_timm_keeps_its_transform_and_labels():
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_for_hf(model, "net", {"label_names": ["a", "b", "c"]}, safe_serialization=True)  # fmt: skip
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    best = model(torch.stack(list(map(prepare, saved_models.photos())))).softmax(1).max(1)
    theirs = [{"label": "abc"[i], "score": s.item()} for s, i in zip(*best, strict=True)]
    assert_alike(Opened("net", data="photos").answers(), theirs, "label")


@pytest.mark.gpu
def test_an_engine_labels_images():
    saved_models.resnet("net", transformers.ConvNextImageProcessorPil(size={"shortest_edge": 56}))
    theirs = transformers.pipeline("image-classification", "net")(saved_models.photos())
    trtsmith.build("net", "m.engine", data="photos", exact_budget=0)
    ours = trtsmith.run("m.engine", "photos").answers
    assert [a["score"] for a in ours] == pytest.approx([b[0]["score"] for b in theirs], abs=5e-3)


def with_adapter(folder):
    """Return what the adapter adds to the weight of the first layer's values."""
    saved_models.bert(folder)
    width = transformers.AutoConfig.from_pretrained(folder).hidden_size
    down, up = torch.randn(2, width), torch.randn(width, 2)
    key = "base_model.model.bert.encoder.layer.0.attention.self.value"
    weights = {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
    pytest.importorskip("safetensors.torch").save_file(weights, f"{folder}/adapter_model.safetensors", {"format": "pt"})  # fmt: skip
    settings = dict(peft_type="LORA", r=2, lora_alpha=2, target_modules=["layer.0.attention.self.value"], base_model_name_or_path="acme/base")  # fmt: skip
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))
    return up @ down


def test_without_peft_an_adapter_is_refused_by_name(monkeypatch):
    with_adapter("bert")
    monkeypatch.setattr(transformers.utils, "is_peft_available", lambda: False)
    with pytest.raises(trtsmith.UnavailableError, match=r"LoRA adapter.*pip install peft"):
        trtsmith.export("bert", "m.onnx")


@pytest.mark.ultralytics
def test_with_peft_an_adapter_is_applied_and_counts_as_the_source():
    pytest.importorskip("peft")
    ids = np.int64([[2, 7, 9, 3]])
    for _ in range(2):
        added = with_adapter("bert")
        trtsmith.export("bert", "m.onnx", shapes={"input_ids": "1,4"})
        shutil.copytree(
            "bert", "base", ignore=shutil.ignore_patterns("adapter*"), dirs_exist_ok=True
        )
        merged = transformers.BertForSequenceClassification.from_pretrained("base")
        merged.bert.encoder.layer[0].attention.self.value.weight.data += added
        found = trtsmith.load("m.onnx")({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})  # fmt: skip
        assert (
            models.error(found["logits"], merged(torch.tensor(ids)).logits.detach().numpy()) < 1e-4
        )


def test_an_encoder_that_lacks_its_pooler_has_no_such_output():
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    (net := transformers.ViTModel(config, add_pooling_layer=False).eval()).save_pretrained("vit")
    x = models.random(1, 3, 16, 16)
    outputs = Opened("vit").adapter.run({"pixel_values": x})
    assert list(outputs) == ["last_hidden_state"]
    assert (
        models.error(outputs["last_hidden_state"], net(torch.tensor(x))[0].detach().numpy()) < 1e-6
    )
