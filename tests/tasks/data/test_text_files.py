"""Lines of text: a bad one costs that line, and a long one is never cut in silence."""

import csv
import json
from pathlib import Path

import models
import numpy as np
import pytest
import texts

import trtsmith
from trtsmith import InputError
from trtsmith.tasks.data.token_inputs import token_inputs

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
    with pytest.raises(
        InputError, match=r"(more than the 16 tokens|cannot be joined).* --truncate"
    ):
        trtsmith.run(texts.counter(task=task), "d.txt")
    assert trtsmith.run("t.onnx", "d.txt", truncate=True).arrays["total"].tolist() == [total]


def test_a_text_is_cut_unasked_only_at_the_models_own_limit():
    Path("d.txt").write_text("a " * 40)
    (answer,) = trtsmith.stream(texts.counter(), "d.txt")
    assert (answer["tokens"], answer["truncated"]) == (16, True)
    trtsmith.export("t.onnx", "short.onnx", shapes={"input_ids": "1,1:4:8"}, data="d.txt")
    with pytest.raises(InputError, match=r"more than the 8 tokens .* a longer range"):
        trtsmith.run("short.onnx", "d.txt")


ROWS = [["007", "a, é b", "1.50"], ["=1+1", 'b "a"\r\nb', ""], ["", "", "x"]]


@pytest.mark.parametrize(
    ("name", "mark", "encoding"),
    [("d.csv", ",", "utf-8"), ("d.CSV", ";", "utf-8-sig"), ("d.tsv", "\t", "utf-16")],
)
def test_a_table_is_read_as_a_spreadsheet_saves_it(name, mark, encoding):
    with open(name, "w", encoding=encoding, newline="") as file:
        rows = [["id", "Review", "tokens"], *ROWS, ["", "", ""]]
        csv.writer(file, delimiter=mark).writerows([*row, ""] for row in rows)
    found = trtsmith.run(texts.counter(), name, "o.jsonl", columns="review").answers
    assert [[each[key] for key in ("id", "Review", "input_tokens")] for each in found] == ROWS
    assert [(each["line"], each["total"]) for each in found] == [(2, 3), (3, 5), (5, 0)]
    with pytest.raises(InputError, match=r"it has 'id', 'Review', 'tokens'.*--columns"):
        trtsmith.run("t.onnx", name)


def test_one_column_or_known_names_need_no_option():
    Path("one.csv").write_text("a b\nb b\n")
    result = trtsmith.run(texts.counter(), "one.csv", "o.json")
    assert result.answers[0]["a b"] == "b b" and "'a b' is taken for the heading" in result.notes[0]
    Path("two.tsv").write_text("passage\tid\tquery\nb b\t1\ta\n")
    Path("two.jsonl").write_text('{"id": [1], "query": "a", "passage": "b b", "line": null}')
    row, line = (next(trtsmith.stream("t.onnx", name)) for name in ("two.tsv", "two.jsonl"))
    assert (row["total"], row["id"], line["total"], line["id"], line["input_line"]) == (
        5,
        "1",
        5,
        [1],
        None,
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"text\na, b\n", "Line 2 of 'd.csv' has 2 cells.*double quotes"),
        (b'id,text\n1,"a\n2,b\n', "from line 2, is no table"),
        (b"id,text\ncaf\xe9,a\n", "Line 2 of 'd.csv' is not text in UTF-8"),
        (b"text,text\na,b\n", "'text' twice"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(content, words):
    Path("d.csv").write_bytes(content)
    with pytest.raises(InputError, match=words):
        trtsmith.run(texts.counter(), "d.csv")


def test_a_model_that_was_built_on_pairs_refuses_half_of_one():
    Path("pairs.csv").write_text("q,p\na,b\nb,a b\n")
    trtsmith.export(texts.counter(), "m.onnx", data="pairs.csv", columns="q,p", shapes={"input_ids": "1:2:2,1:4:8"})  # fmt: skip
    with trtsmith.load("m.onnx") as model:
        assert model.predict([("a", "b b")])[0]["total"] == 5
        for half in ("a", ("a", " "), {"text": "a", "doc": "b"}):
            with pytest.raises(InputError, match="Item 0 is one text, and the model takes a pair"):
                model.predict([half])


def test_a_prompt_is_chosen_by_its_name():
    with trtsmith.load(texts.counter(prompts={"query": "b b "}, prompt="a ")) as model:
        assert [model.predict(["a"], prompt=each)[0]["total"] for each in (None, "query")] == [2, 5]
        with pytest.raises(InputError, match=r"no prompt 'doc'\. Choose from 'query'"):
            model.predict(["a"], prompt="doc")


def test_a_tokenizer_that_cuts_the_start_keeps_the_end():
    with trtsmith.load(texts.counter(cuts_the_start=True)) as model:
        assert model.predict(["a " * 20 + "b " * 16])[0]["total"] == 32


def with_shapes(model, data):
    """Return the answers, and the shape of each call."""
    shapes, start = [], model._start
    model._start = lambda given, turn: shapes.append(given["input_ids"].shape) or start(given, turn)
    return list(trtsmith.stream(model, data)), shapes


def test_sorted_texts_come_back_in_their_order_from_few_shapes():
    trtsmith.export(texts.counter(longest=64), "m.onnx", shapes={"input_ids": "1:4:12,1:16:64"})
    counts = np.random.default_rng(0).integers(1, 60, 13_000)
    Path("d.txt").write_text("\n".join("b " * count for count in counts))
    with trtsmith.load("m.onnx") as model:
        found, shapes = with_shapes(model, "d.txt")
    assert [(a["line"], a["total"]) for a in found] == list(enumerate(2 * counts, 1))
    assert set(shapes) == {(12, 16), (12, 32), (12, 64)}
    assert sum(map(np.prod, shapes)) < 0.75 * 64 * len(counts)
    assert trtsmith.run("m.onnx", "d.txt").arrays["tokens"].tolist() == counts.tolist()


@pytest.mark.parametrize(
    ("count", "expected"), [(3, {(4, 32)}), (19, {(8, 32), (8, 16), (4, 16)}), (300, {(8, 32), (64, 16)})]
)  # fmt: skip
def test_only_a_long_job_takes_the_range_of_large_batches(count, expected):
    shapes = [{"input_ids": "1:4:8,1:16:32"}, {"input_ids": "1:64:64,1:16:16"}]
    trtsmith.export(texts.counter(longest=32), "m.onnx", shapes=shapes)
    Path("d.txt").write_text("a\n" * (count - 1) + "b " * 30)
    with trtsmith.load("m.onnx") as model:
        found, shapes = with_shapes(model, "d.txt")
    assert [each["total"] for each in found] == [1] * (count - 1) + [60]
    assert set(shapes) == expected


def test_sorted_texts_keep_their_files_and_all_before_a_late_bad_line():
    trtsmith.export(texts.counter(), "m.onnx", shapes={"input_ids": "1:32:64,1:8:16"})
    Path("d").mkdir()
    Path("d/1.txt").write_text("a\nb b\n" * 2500)
    Path("d/2.txt").write_bytes(b"b\n" * 4000 + b"a " * 20 + b"\n\xe9\na")
    files = ["1.txt"] * 5000 + ["2.txt"] * 4002
    result = trtsmith.run("m.onnx", "d", "o.npz", skip_damaged=True)
    assert result.arrays["source_files"].tolist() == files and result.skipped == ("2.txt",)
    assert result.arrays["total"].tolist() == [1, 4] * 2500 + [2] * 4000 + [16, 1]
    with pytest.raises(InputError, match=r"Line 4002 of 'd/2.txt' is not text.*so far \(9001\)"):
        trtsmith.run("m.onnx", "d", "o.jsonl")
    kept = list(map(json.loads, Path("o.partial.jsonl").read_text().splitlines()))
    assert [each["file"] for each in kept] == files[:-1]
    assert (kept[-1]["line"], kept[-1]["truncated"]) == (4001, True)


@pytest.mark.parametrize("template", ["$A", "$A ?:2", "$A:1"])
@pytest.mark.parametrize("given", [["a b a", "", "b"], ["a b a b", ("a", "b"), "b"]])
def test_token_inputs_are_those_of_the_tokenizers_own_padding(template, given):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, pair="$A $B:1", special_tokens=[("?", 0)]
    )
    names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    found = token_inputs(tokenizer.encode_batch_fast(given), list(names), 8, 7)
    tokenizer.enable_padding(length=8, pad_id=7)
    for name, theirs in names.items():
        assert found[name].tolist() == [getattr(e, theirs) for e in tokenizer.encode_batch(given)]


def test_json_that_is_not_strict_is_read_and_written_as_strict():
    Path("d.jsonl").write_text(f'{{"text": "a", "n": NaN, "id": {10**30}, "odd": "\\ud800"}}\n{{"text": "a", "n": 1e999, "id": {10**30 + 1}}}\n{{"text": "a", "id": {10**30 + 2}}}')  # fmt: skip
    found = trtsmith.run(texts.counter(), "d.jsonl", "o.jsonl").answers
    assert [(each.get("n"), each["id"] - 10**30) for each in found] == [(None, n) for n in range(3)]
    assert found[0]["odd"] == "\ud800"


def test_quotes_that_quote_nothing_stay_in_a_tsv():
    rows = ['"a b', "b", 'a"', '"a" b', '"b']
    Path("d.tsv").write_text("text\tid\n" + "".join(f"{row}\t{n}\n" for n, row in enumerate(rows)))
    Path("e.tsv").write_text("id\ttext\n" + "\n".join(f"{n}\t{row}" for n, row in enumerate(rows)))
    for name in ("d.tsv", "e.tsv"):
        found = trtsmith.stream(texts.counter(), name)
        assert [(each["line"], each["text"]) for each in found] == list(enumerate(rows, 2))


@pytest.mark.parametrize("row", ['{"id": "b", "text": null}', '{"id": "b"}'])
def test_no_other_column_stands_in_for_a_missing_text(row):
    Path("d.jsonl").write_text(f'{{"id": "a", "text": "a"}}\n{row}')
    with pytest.raises(InputError, match=r"Line 2 .* holds no text"):
        trtsmith.run(texts.counter(), "d.jsonl")
