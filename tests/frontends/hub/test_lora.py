"""A folder that holds only a LoRA adapter is merged with its base."""

import json
import shutil
from pathlib import Path

import models
import numpy as np
import pytest

import trtsmith
from trtsmith.formats.options.commands import GraphSpec
from trtsmith.frontends.hub.opening import resolve

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
saved_models = pytest.importorskip("saved_models")
pytestmark = [pytest.mark.frameworks, pytest.mark.ultralytics]

IDS = np.int64([[2, 7, 9, 3]])


def trained(base="base", labels=5):
    """Save an adapter with a head of its own, and return its logits."""
    peft = pytest.importorskip("peft")
    saved_models.bert(base)
    model = transformers.BertForSequenceClassification.from_pretrained(
        base, num_labels=labels, ignore_mismatched_sizes=True
    )
    settings = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, lora_alpha=64)
    (model := peft.get_peft_model(model, settings).eval()).save_pretrained("adapter")
    with torch.no_grad():
        logits = model(torch.tensor(IDS)).logits.numpy()
        with model.disable_adapter():
            assert models.error(model(torch.tensor(IDS)).logits.numpy(), logits) > 1e-3
    return logits


def edit(**changes):
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def exported_logits():
    result = trtsmith.export("adapter", "m.onnx", shapes={"input_ids": "1,4"})
    inputs = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}
    return trtsmith.load("m.onnx")(inputs)["logits"], result.notes


def test_it_gives_what_peft_gives_and_the_base_counts_as_the_source():
    expected = trained()
    found, notes = exported_logits()
    assert models.error(found, expected) < 1e-4 and any("merged into" in each for each in notes)
    saved, _ = resolve("adapter", GraphSpec())
    assert {"model.safetensors", "adapter_model.safetensors"} < {Path(f).name for f in saved.files}


def test_a_base_on_the_hub_and_the_adapters_own_tokenizer(hub):
    expected = trained("hub/acme/base")
    edit(base_model_name_or_path="acme/base")
    transformers.AutoTokenizer.from_pretrained("hub/acme/base").save_pretrained("adapter")
    found, notes = exported_logits()
    assert models.error(found, expected) < 1e-4 and any("hf://acme/base@" in each for each in notes)
    assert resolve("adapter", GraphSpec())[0].path == str(Path("adapter").absolute())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": "/no/such/folder"}, "set base_model_name_or_path"),
        ({"peft_type": "PREFIX_TUNING"}, "not LORA"),
        ({"target_modules": ["query"]}, "does not fit"),
        ({"target_modules": ["query", "key", "value"]}, "does not fit"),
        ({"base_model_name_or_path": "adapter"}, "no plain model"),
    ],
)
def test_an_adapter_that_would_not_be_applied_whole_is_refused(changes, words):
    trained()
    edit(**changes)
    with pytest.raises(trtsmith.InputError, match=words):
        resolve("adapter", GraphSpec())


def test_a_downloaded_adapter_cannot_name_a_folder_here(hub):
    trained(str(Path("base").absolute()))
    shutil.copytree("adapter", "hub/acme/adapter")
    with pytest.raises(trtsmith.InputError, match="cannot be found"):
        resolve("hf://acme/adapter", GraphSpec())
