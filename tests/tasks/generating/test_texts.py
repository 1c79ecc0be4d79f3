"""Bundles that read texts or pictures write what `generate` writes."""

import collections
import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import trtsmith
from trtsmith.api import generating
from trtsmith.tasks.generating.texts import tokens_of

pytestmark = pytest.mark.frameworks


@pytest.fixture
def chat(exported):
    source, result = exported("llama", max_input_tokens=40, data=[{"text": "a private text"}])
    with trtsmith.load(result.path) as bundle:
        yield source, result, bundle


def written(answers):
    return [(each["text"], each.get("reached_max_tokens", False)) for each in answers]


def test_a_decoder_answers_texts_of_unequal_lengths_as_generate_does(chat, generators):
    source, result, bundle = chat
    texts, expected = generators.TEXTS, generators.generated(source, generators.TEXTS, 12)
    assert {is_cut for _, is_cut in expected} == {True, False}
    assert written(answers := bundle.predict(texts)) == expected
    assert [(each["sample"], each["input_text"]) for each in answers] == list(enumerate(texts))
    bare = generators.generated(source, texts, 5, chat=False)
    assert written(bundle.predict(texts, chat=False, max_tokens=5)) == bare
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "why?"}]
    answers = bundle.predict([{"messages": messages}])
    assert written(answers) == generators.generated(source, [messages], 12)
    assert result.verification.real_samples == 1 and list(result.parts) == [
        "prompt",
        "draw",
        "step",
    ]
    for file in result.path.iterdir():
        assert b"private" not in file.read_bytes() and bytes(source.parent) not in file.read_bytes()


def test_run_and_stream_read_files(chat, generators):
    source, result, bundle = chat
    Path("texts.txt").write_text("\n".join(generators.TEXTS))
    ran = trtsmith.run(result.path, "texts.txt", "out.jsonl")
    assert written(ran.answers) == generators.generated(source, generators.TEXTS, 12)
    assert [(each["file"], each["line"]) for each in ran.answers][1] == ("texts.txt", 2)
    assert "4 of the answers reached --max-tokens" in ran.notes[0]
    assert list(trtsmith.stream(bundle, "texts.txt")) == ran.answers


def test_pictures_are_read(exported, generators):
    source, result = exported("trocr")
    blocks = np.random.default_rng(0).integers(0, 256, (5, 2, 3, 3), np.uint8)
    pictures = [Image.fromarray(each.repeat(10, 0).repeat(11, 1)) for each in blocks]
    inputs = generators.tf.ViTImageProcessorPil.from_pretrained(source)(
        pictures, return_tensors="pt"
    )
    tokens = generators.library_model(source).generate(**inputs, max_new_tokens=12)
    tokenizer = generators.tf.AutoTokenizer.from_pretrained(source)
    expected = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    with trtsmith.load(result.path) as bundle:
        assert [each["text"] for each in bundle.predict(pictures)] == expected
    assert len(set(expected)) > 1


def test_sampling_has_the_librarys_odds_and_repeats_with_a_seed(chat, generators):
    source, _, bundle = chat
    how = dict(temperature=1.5, top_k=8, top_p=0.8)
    ids = generators.torch.tensor([tokens_of(bundle._generation, "no")])
    wanted = dict(
        do_sample=True, max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    odds = generators.library_model(source).generate(ids, **how, **wanted).scores[0][0].softmax(0)
    tokenizer, expected = generators.tf.AutoTokenizer.from_pretrained(source), collections.Counter()
    for token in odds.nonzero().ravel().tolist():
        expected[tokenizer.decode([token], skip_special_tokens=True)] += float(odds[token])
    answers = bundle.predict(["no"] * 800, max_tokens=1, seed=1, **how)
    found = collections.Counter(each["text"] for each in answers)
    assert set(found) == set(expected) and 2 < len(found) < 8
    assert all(abs(found[text] / 800 - share) < 0.05 for text, share in expected.items())
    first, again, other = (bundle.predict(["no", "a", "no"], seed=s, **how) for s in (5, 5, 6))
    assert first == again != other and first[0]["text"] != first[2]["text"]
    assert bundle.predict(["no"], seed=5, **how) == first[:1]


def test_bench_times_the_prompt_and_a_token(chat, cli):
    path = chat[1].path
    rows = trtsmith.bench(path, path, seconds=0.01, report="bench.html").rows
    assert [row.model for row in rows] == [f"{path}, prompt", f"{path}, step"] * 2
    assert all(row.batch == 2 and row.error == 0 and row.host.median_ms > 0 for row in rows)
    assert rows[3].speedup == pytest.approx(rows[1].host.median_ms / rows[3].host.median_ms)
    assert Path("bench.html").exists()
    Path("a.txt").write_text("why?")
    found = cli("bench", str(path), "--seconds", "0.01", "--data", "a.txt", "--json").json
    assert found["data"] == "a real sample"


def test_inspect_describes_each_part_and_the_limits(chat):
    facts = trtsmith.inspect(chat[1].path)
    assert list(facts.parts) == ["prompt", "draw", "step"] and facts.task == "generate"
    assert "up to 12 tokens from up to 40" in facts.notes[0]
    assert facts.size_bytes > sum(each.size.total_bytes for each in facts.parts.values())


def test_tritons_backend_answers_with_a_packaged_bundle(chat, generators, monkeypatch):
    _, result, bundle = chat
    made = trtsmith.package(result.path, "repo")
    assert (made.name, made.backend) == ("m", "python")
    assert '"items"' in Path("repo/m/config.pbtxt").read_text()
    server = SimpleNamespace(Tensor=lambda _, array: array, InferenceResponse=lambda given: given)
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", server)
    backend = runpy.run_path(str(made.path / "model.py"))["TritonPythonModel"]()
    backend.initialize({"model_instance_kind": "CPU"})
    rows = np.array([[each.encode()] for each in generators.TEXTS], object)
    request = SimpleNamespace(inputs=lambda: [SimpleNamespace(as_numpy=lambda: rows)])
    ((answers,),) = backend.execute([request])
    backend.finalize()
    assert [json.loads(each) for (each,) in answers] == bundle.predict(generators.TEXTS)


def test_what_a_bundle_cannot_do_is_refused_by_name(chat):
    source, result, bundle = chat
    long = "a long text " * 9
    refusals = {
        "takes 40.*--max-input-tokens, or add --truncate": lambda: bundle.predict([long]),
        "room for 12 tokens": lambda: bundle.predict(["a"], max_tokens=13),
        "--language has no effect": lambda: bundle.predict(["a"], language="de"),
        "Add --temperature": lambda: bundle.predict(["a"], seed=1),
        "is a pair": lambda: bundle.predict([("a", "b")]),
        "not as a chat has them": lambda: bundle.predict([{"messages": ["a"]}]),
        "takes no arrays": lambda: bundle({}),
        r"End the name in \.json or \.jsonl": lambda: trtsmith.run(result.path, [b"a"], "a.srt"),
        "Time the other models apart": lambda: trtsmith.bench(result.path, source),
        "--batches does not go with": lambda: trtsmith.bench(result.path, batches=[2]),
        "--report is for one model": lambda: trtsmith.inspect(result.path, report="a.html"),
        "A bundle has its own ranges": lambda: trtsmith.package(result.path, "triton", batch=2),
        "verify SOURCE": lambda: trtsmith.verify(result.path),
        "--opset does not go with": lambda: trtsmith.export(source, "a.bundle", opset=18),
        "has one size": lambda: trtsmith.export(source, "a.bundle", batch="1:2:4"),
        "smaller --max-tokens": lambda: trtsmith.export(source, "a.bundle", max_tokens=9999),
        "-o NAME.bundle": lambda: trtsmith.export(source, "a.onnx", max_tokens=9),
        "for a bundle that generates": lambda: bundle.parts["step"].predict([], timestamps=True),
    }
    for words, call in refusals.items():
        with pytest.raises(trtsmith.InputError, match=words):
            call()
    assert not list(Path().iterdir())
    cut, whole = bundle.predict([long, long[:35]], truncate=True)
    assert cut["truncated"] and "truncated" not in whole and cut["text"] == whole["text"]
    assert [each["sample"] for each in bundle.predict([long, "a"], skip_damaged=True)] == [1]


def test_a_chat_template_cannot_leave_its_sandbox(chat):
    own = replace(chat[2]._generation, chat_template="{{ messages.__class__.__mro__ }}")
    with pytest.raises(trtsmith.InputError, match="unsafe"):
        tokens_of(own, "a")


def test_verify_finds_other_weights_and_other_rules(chat, generators):
    source, result, _ = chat
    assert trtsmith.verify(source, result.path).passed
    shutil.copytree(source, "rules")
    settings = json.loads((file := Path("rules/generation_config.json")).read_text())
    file.write_text(json.dumps(settings | {"suppress_tokens": list(range(3, 25))}))
    found = trtsmith.verify("rules", result.path).candidates[0].verification
    assert not found.passed and found.error < 1e-4 and "which is no tie" in found.first_miss()
    model = generators.library_model(source)
    model.model.norm.weight.data *= 1.01  # The same tokens win.
    model.save_pretrained(shutil.copytree(source, "weights"))
    found = trtsmith.verify("weights", result.path).candidates[0].verification
    assert found.error == pytest.approx(0.01, rel=0.05) and "'logits'" in found.first_miss()


def test_it_runs_with_no_pytorch_and_refuses_changed_settings(chat):
    _, result, bundle = chat
    code = f"""
import sys
sys.modules.update(torch=None, transformers=None)
import trtsmith
from trtsmith.api import generating
print(trtsmith.load({str(result.path)!r}).predict(["a cat"])[0]["text"], end="")"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == bundle.predict(["a cat"])[0]["text"]
    with Path(shutil.copytree(result.path, "copy.bundle"), "generation.json").open("a") as file:
        file.write(" ")
    with pytest.raises(trtsmith.InputError, match="or differs"):
        trtsmith.load("copy.bundle")


def test_sequences_that_miss_get_a_step_in_fp32_and_no_other_part_again(generators, monkeypatch):
    def missing_once(made, *more):
        judged.append(dict(made))
        found = real(made, *more)
        if len(judged) > 1:
            return found
        case = found.cases[0]
        case = replace(case, outputs=(replace(case.outputs[0], passed=False), *case.outputs[1:]))
        return replace(found, passed=False, cases=(case,))

    real, judged = generating._judged_together, []
    monkeypatch.setattr(generating, "_judged_together", missing_once)
    how = {"max_tokens": 4, "max_input_tokens": 24, "batch": 1, "precision": "fp16"}
    result = trtsmith.export(generators.llama("llama"), "m.bundle", **how)
    assert result.verification.passed and "so the step computes in FP32" in result.notes[1]
    assert [name for name, part in judged[1].items() if part is not judged[0][name]] == ["step"]
    step = result.parts["step"]
    assert (result.precision, step.precision) == ("fp16", "fp32")
    assert {each.dtype for each in step.inputs if "cache" in each.name} == {"float16"}
