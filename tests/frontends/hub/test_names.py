"""Names, and what is fetched for them, against a hub on this machine."""

import json
import shutil
from pathlib import Path

import mock_hub
import onnx
import pytest

import trtsmith
from trtsmith.formats.hub_names import HubName
from trtsmith.frontends.hub.folders import Folder

QUICK = dict(exact_budget=0, targets="sm86")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("hf://a/b.c", ("a/b.c", None, "")),
        (Path("hf://a/b/"), ("a/b", None, "")),
        ("HF://models/a/b@v1.0/onnx/m.onnx", ("a/b", "v1.0", "onnx/m.onnx")),
        ("hf://a/b@refs/pr/3/unet", ("a/b", "refs/pr/3", "unet")),
    ],
)
def test_a_name_is_read(text, parts):
    assert HubName.parse(text) == parts == HubName.parse(str(HubName(*parts)))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("hf://gpt2", "Write hf://ORG/NAME"),
        ("hf://acme/mood/../other", "Write hf://ORG/NAME"),
        ("acme/mood", "write hf://acme/mood"),
        ("https://huggingface.co/acme/mood", "write hf://acme/mood"),
        ("hf://acme/none", "has no model hf://acme/none"),
        ("hf://acme/mood@v9", "has no revision 'v9'"),
        ("hf://acme/mood/unet", "has no 'unet'. Add one of these to its path: 'model.onnx'"),
        ("hf://gated/mood", "is gated. Accept its terms"),
    ],
)
def test_a_bad_name_is_explained(hub, name, words):
    mock_hub.classifier("hub/gated/mood")
    with pytest.raises(trtsmith.InputError, match=words):
        trtsmith.export(name, "m.onnx")
    assert not Path("m.onnx").exists()


def test_without_the_hub_only_a_cached_model_serves(hub):
    Path("hub/acme/mood/train.py").write_text("raise SystemExit")
    trtsmith.export("hf://acme/mood", "m.onnx")
    assert set(hub.fetched) == {"config.json", "model.onnx", "vocab.txt"}
    hub.stop()
    notes = trtsmith.export("hf://acme/mood", "m.onnx").notes
    assert any(f"cached copy of hf://acme/mood@{hub.commit('acme/mood')}" in n for n in notes)
    with pytest.raises(trtsmith.UnavailableError, match="not in the cache, and the hub cannot"):
        trtsmith.export("hf://acme/other", "m.onnx")
    assert trtsmith.export("hub/acme/mood", "m.onnx").verification.passed


def test_the_manifest_names_the_commit_and_make_follows_it(hub):
    Path("a.txt").write_text("good film\nvery bad\n")
    Path("trtsmith.toml").write_text(
        "[models.m]\nsource = 'hf://acme/mood'\noutput = 'm.engine'\ndata = 'a.txt'\nexact_budget = 0\ntargets = 'sm86'"
    )
    assert [trtsmith.make().models[0].built for _ in range(2)] == [True, False]
    manifest, commit = json.loads(Path("m.engine.json").read_text()), hub.commit("acme/mood")
    assert manifest["source"]["revision"] == commit
    assert manifest["source"]["path"] == manifest["command"][2] == f"hf://acme/mood@{commit}"
    assert manifest["profiles"][0]["attention_mask"] == [[1, 8, 16], [2, 40, 40]]
    shutil.rmtree("hf-home")
    assert not trtsmith.make().models[0].built
    Path("hub/acme/mood/README.md").write_text("New.")
    assert trtsmith.make().models[0].reason == "its source changed"


def test_verify_and_bench_take_a_name_and_text(hub):
    Path("a.txt").write_text("good film\nvery bad\n")
    trtsmith.export("hf://acme/mood", "m.onnx", precision="fp16")
    found = trtsmith.verify("hf://acme/mood", "m.onnx", data="a.txt")
    assert found.passed and found.candidates[0].verification.data.startswith("2 real samples")
    timed = trtsmith.bench("hf://acme/mood", "m.onnx", data="a.txt", batches=[2], seconds=0.01)
    assert [(row.model, row.error < 1e-2) for row in timed.rows] == [("hf://acme/mood", True), ("m.onnx", True)]  # fmt: skip


PIPELINE = [
    "model_index.json", "v1.safetensors", "tokenizer/vocab.json", "tokenizer/merges.txt",
    "unet/config.json", "unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.safetensors",
    "unet/diffusion_pytorch_model.fp16.safetensors", "text_encoder/config.json", "text_encoder/pytorch_model.bin",
]  # fmt: skip


def test_only_the_files_of_one_part_are_chosen():
    for name, content in {
        "model_index.json": {"_class_name": "P", "text_encoder": [], "tokenizer": [], "unet": []},
        "unet/config.json": {"_class_name": "UNet2DModel"},
        "text_encoder/config.json": {"model_type": "clip_text_model"},
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(json.dumps(content))
    folder = Folder("a/b", Path(), PIPELINE, with_code=False)
    unet = ["unet/config.json", "unet/diffusion_pytorch_model.safetensors"]
    assert folder.choose()[:3] == ("diffusers", "unet", unet)
    encoder = folder.choose("text_encoder")
    assert (encoder.library, encoder.pipeline_tokenizer) == ("transformers", "tokenizer")
    assert set(encoder.files) == {f for f in PIPELINE if f.startswith(("text_", "tokenizer"))}


def test_a_hub_that_never_answers_gives_way_to_the_cached_copy(hub, monkeypatch):
    trtsmith.export("hf://acme/mood", "m.onnx")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.shutdown()  # Its socket still takes connections.
    assert "cached copy" in str(trtsmith.export("hf://acme/mood", "m.onnx").notes)
    with pytest.raises(trtsmith.UnavailableError, match="cannot be reached"):
        trtsmith.export("hf://acme/other", "m.onnx")


def test_external_weights_of_any_name_are_fetched(hub):
    graph = "hub/acme/mood/model.onnx"
    onnx.save(
        onnx.load(graph), graph, save_as_external_data=True, location="w.bin", size_threshold=0
    )
    assert trtsmith.export("hf://acme/mood", "m.onnx").verification.passed


def test_deeply_nested_settings_are_named():
    (mock_hub.classifier("saved") / "config.json").write_text("[" * 100_000)
    with pytest.raises(trtsmith.InputError, match=r"config.json' cannot be read"):
        trtsmith.export("saved", "m.onnx")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["adapter_model.safetensors"], "but not the model that it adapts"),
        (["pytorch_lora_weights.safetensors", "diffusion_pytorch_model.bin"], "diffusers does not"),
    ],
)
def test_an_adapter_that_nothing_would_apply_is_refused_by_name(files, words):
    Path("config.json").write_text('{"_class_name": "UNet2DModel"}')
    with pytest.raises(trtsmith.InputError, match=f"LoRA adapter '{files[0]}'.*{words}"):
        Folder("a/b", Path(), files, with_code=False).choose()
