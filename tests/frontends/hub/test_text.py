"""Text files as data, and the processor that is stored for them."""

import json
import shutil
from pathlib import Path

import mock_hub
import models
import numpy as np
import pytest

import trtsmith
from trtsmith.core.shapes import Range
from trtsmith.core.tensors import Default, OptionalInput, TensorSpec
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.processor_file import parse_processor, read_processor
from trtsmith.frontends.hub.opening import resolve
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.data.lengths import Lengths
from trtsmith.tasks.data.reading import Reading

FIXTURE = Path(__file__).parents[2] / "fixtures/processor-1.engine.processor"


@pytest.fixture
def model():
    pytest.importorskip("transformers")
    trtsmith.export(mock_hub.classifier("mood"), "m.onnx")
    shutil.rmtree("mood")
    return "m.onnx"


def answers(model, name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return trtsmith.run(model, name, "out.jsonl").answers


def test_text_gets_its_labels_however_it_was_saved(model):
    plain = answers(model, "a.txt", "Good film\nbad bad good\ngood")
    assert [(a["line"], a["text"], a["label"]) for a in plain] == [
        (1, "Good film", "POSITIVE"), (2, "bad bad good", "NEGATIVE"), (3, "good", "POSITIVE"),
    ]  # fmt: skip
    assert answers(model, "a.txt", "\ufeffGood film\r\nbad bad good\r\ngood\r\n \r\n") == plain
    assert answers(model, "a.txt", "Good film\rbad bad good\rgood\r") == plain
    assert answers(model, "a.txt", "Good film\r\nbad bad good\r\ngood".encode("utf-16")) == plain
    lines = '"Good film"\n{"text": "bad bad good", "label": 1}\n\n["good", "good film"]\n'
    found = answers(model, "a.jsonl", lines)
    assert [a["scores"] for a in found[:2]] == [a["scores"] for a in plain[:2]]
    assert found[2]["line"] == 4 and found[2]["score"] > plain[2]["score"]


def test_decoded_classes_get_the_scores_that_the_config_states(model):
    plain = answers(model, "a.txt", "good")
    trtsmith.export(mock_hub.classifier("mood"), "d.onnx", decode="classes", data="a.txt")
    (decoded,) = answers("d.onnx", "a.txt", "good")
    assert dict(zip(decoded["names"], decoded["scores"], strict=True)) == pytest.approx(plain[0]["scores"])  # fmt: skip


def test_an_exported_file_builds_with_text_and_keeps_its_processor(model):
    Path("a.txt").write_text("good film")
    trtsmith.export(model, "again.onnx", data="a.txt", shapes={"input_ids": "1:2:2,2:8:8"})
    assert answers("again.onnx", "a.txt", "bad")[0]["label"] == "NEGATIVE"


def test_a_long_text_is_cut_aloud(model):
    Path("a.txt").write_text("good\n" + "good " * 38 + "bad " * 99)
    result = trtsmith.run(model, "a.txt")
    assert [(a.get("truncated"), a["label"]) for a in result.answers] == [(None, "POSITIVE"), (True, "POSITIVE")]  # fmt: skip
    assert "more than 40 tokens" in result.notes[0]


def test_bad_text_is_refused_by_its_line(model):
    for name, content, words in [
        ("a.txt", "good\ncafé".encode("cp1252"), "Line 2 of 'a.txt' is not text in UTF-8"),
        ("a.jsonl", "[" * 100_000, "Line 1 of 'a.jsonl' is not JSON"),
        ("a.txt", "\n\n", "holds no"),
        ("a.jsonl", '"good"\ngood', "Line 2 of 'a.jsonl' is not JSON"),
        ("a.jsonl", '{"a": "good", "b": "bad"}', "Line 1 of 'a.jsonl' holds no text.*--columns"),
        ("a.jsonl", '{"text": "good", "text_pair": 3}', "Line 1 of 'a.jsonl' holds no text"),
        ("a.xlsx", "text\ngood", r"text \(\.txt"),
    ]:
        with pytest.raises(trtsmith.InputError, match=words):
            answers(model, name, content)


def test_lengths_are_padded_to_few_sizes():
    lengths = Lengths(("input_ids",), 8, (Range(4, 48, 200),))
    assert {lengths.padded(n, None) for n in range(1, 201)} == {16, 32, 48, 64, 128, 200}
    assert all(lengths.padded(n, None) >= n for n in range(1, 201))


def test_the_processor_moves_with_the_engine():
    pytest.importorskip("transformers")
    options = dict(exact_budget=0, targets="sm86", shapes={"attention_mask": "1:2:3,8"})
    built = trtsmith.build(mock_hub.classifier("mood"), "a/m.engine", **options)
    assert built.profiles[0]["input_ids"] == (Range(1, 2, 3), Range.fixed(8))
    Path("a").rename("b")
    digest = Manifest.of(json.loads(Path("b/m.engine.json").read_text())).processor_sha256
    assert read_processor(Path("b/m.engine"), digest).labels == ("NEGATIVE", "POSITIVE")
    Path("b/m.engine.processor").unlink()
    with pytest.raises(trtsmith.InputError, match="Copy it with the engine"):
        read_processor(Path("b/m.engine"), digest)


def test_a_stored_processor_of_version_1_opens():
    processor = parse_processor(FIXTURE.read_bytes(), "It")
    assert (processor.reads, processor.longest, processor.labels[1]) == ("text", 40, "POSITIVE")
    with pytest.raises(trtsmith.InputError, match="Upgrade trtsmith"):
        parse_processor('{"format_version": 2}', "It")


@pytest.mark.gpu
def test_a_moved_engine_labels_text():
    pytest.importorskip("transformers")
    trtsmith.build(mock_hub.classifier("mood"), "a/m.engine", exact_budget=0)
    shutil.rmtree("mood")
    Path("a").rename("b")
    found = answers("b/m.engine", "a.txt", "good film\nvery bad\n" * 10)
    assert [each["label"] for each in found] == ["POSITIVE", "NEGATIVE"] * 10


def test_text_comes_with_an_empty_cache_for_a_model_that_has_one():
    pytest.importorskip("tokenizers")
    Path("a.txt").write_text("good\nbad\n")
    ids = TensorSpec("input_ids", "int64", (None, None))
    cache = OptionalInput("past", "float32", (None, 3, None, 4), Default("input_ids", "present"))
    processor = parse_processor(FIXTURE.read_bytes(), FIXTURE)
    (batch,) = Dataset("a.txt", reading=Reading(processor)).batches(
        [ids, TensorSpec("attention_mask", "int64", ids.shape), cache]
    )
    assert batch["past"].shape == (2, 3, 0, 4)


@pytest.mark.parametrize("length", ["T", "8"])
def test_an_onnx_file_is_padded_only_if_that_changes_nothing(length):
    pytest.importorskip("transformers")
    folder = mock_hub.classifier("mood")
    assert resolve(folder, ExportSpec())[1].processor.pads
    reads_the_end = f"""(int64[N,{length}] input_ids, int64[N,{length}] attention_mask) => (float[N,2] logits) {{
        last = Gather <axis = 1> (input_ids, end)  logits = Gather(table, last) }}"""
    models.save(
        reads_the_end,
        next(Path(folder).rglob("*.onnx")),
        end=np.int64(-1),
        table=models.random(99, 2),
    )
    assert not resolve(folder, ExportSpec())[1].processor.pads


@pytest.mark.parametrize(("width", "rows"), [(32, 256), (384, 256), (768, 128), (1024, 64), (4096, 0)])  # fmt: skip
def test_a_classifier_gets_a_second_range_for_many_short_texts(width, rows):
    pytest.importorskip("transformers")
    config = mock_hub.classifier("mood") / "config.json"
    own = {"dim": width, "max_position_embeddings": 512}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    usual, *short = (each["input_ids"] for each in resolve("mood", ExportSpec())[1].shapes)
    assert usual == (Range(1, 8, 16), Range(2, 64, 512))
    assert short == [(Range(1, rows, rows), Range(2, 64, 64))][:rows]
    assert len(resolve("mood", ExportSpec(batch="1:2:4"))[1].shapes) == 1
