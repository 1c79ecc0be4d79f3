"""Lines of text: a bad one costs that line, and a long one is never cut in silence."""

from pathlib import Path

import models
import numpy as np
import pytest
import texts

import trtsmith
from trtsmith import InputError

BAD = [b"oops", b'{"other": 1}', b'"caf\xe9"', b'"\\ud800"', b"[" * 100_000]


@pytest.mark.parametrize("bad", BAD, ids=range(len(BAD)))
def test_a_bad_line_costs_only_itself(bad):
    Path("d.jsonl").write_bytes(b"\n".join([*[b'"a"'] * 13, bad, *[b'"b"'] * 20]))
    result = trtsmith.run(texts.counter(), "d.jsonl", "o.jsonl", skip_damaged=True)
    assert [each["line"] for each in result.answers] == [*range(1, 14), *range(15, 35)]
    assert result.skipped == ("d.jsonl",) and "Line 14 of 'd.jsonl'" in result.notes[0]
    with pytest.raises(InputError, match=r"Line 14 .* such lines with --skip-damaged"):
        trtsmith.run("t.onnx", "d.jsonl", "o.jsonl")
    assert len(Path("o.partial.jsonl").read_text().splitlines()) == 13


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_texts_and_labels_are_read_in_any_of_unicodes_encodings(encoding):
    Path("d.txt").write_bytes("a é\r\nb\r\n  \r\n".encode(encoding))
    assert [each["text"] for each in trtsmith.stream(texts.counter(), "d.txt")] == ["a é", "b"]
    source = models.save("(float[1,2] x) => (float[1,2] y) { y = Neg(x) }")
    trtsmith.export(source, "m.onnx", decode="classes", labels="d.txt")
    assert trtsmith.run("m.onnx", np.float32([[1, 2]])).answers[0]["names"] == ["a é", "b"]


@pytest.mark.parametrize("repeats", [20, 20_000])
@pytest.mark.parametrize(("task", "total"), [("token classes", 16), ("next token", 32)])
def test_a_text_that_would_lose_its_answer_is_cut_only_on_request(task, total, repeats):
    Path("d.txt").write_text("a " * repeats + "b " * repeats)
    with pytest.raises(InputError, match=r"Line 1 .* more than the 16 tokens .* --truncate"):
        trtsmith.run(texts.counter(task=task), "d.txt")
    assert trtsmith.run("t.onnx", "d.txt", truncate=True).arrays["total"].tolist() == [total]


def test_a_text_is_cut_unasked_only_at_the_models_own_limit():
    Path("d.txt").write_text("a " * 40)
    (answer,) = trtsmith.stream(texts.counter(), "d.txt")
    assert (answer["tokens"], answer["truncated"]) == (16, True)
    trtsmith.export("t.onnx", "short.onnx", shapes={"input_ids": "1,1:4:8"}, data="d.txt")
    with pytest.raises(InputError, match=r"more than the 8 tokens .* a longer range"):
        trtsmith.run("short.onnx", "d.txt")
